"""Format 2 on real compiles: what it tells apart, where a change points, and the move to it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from harness import check, op
from harness.cli.main import main
from harness.goldens.table import IN_FORMAT_1
from harness.goldens.text import parse_golden

RELEASED = Path(__file__).parents[1] / "released" / "b989ef3"
STATIC, DYNAMIC = "aot_eager-static-v2-default", "aot_eager-dynamic-v2-default"


@op("(Tensor(a!) x, str label) -> ()")
def labelled(x, label):
    x.add_(len(label))


def separate():
    return torch.randn(6), torch.randn(6), torch.randn(5, 7), torch.randn(6), torch.randn(6), 3, 4


def aliased():
    base = torch.randn(8)
    return base[:6], base[2:], *separate()[2:]


def graph_of(body, inputs=separate, mode=DYNAMIC):
    scope = {"torch": torch, "labelled": labelled}
    exec("def f(x, y, m, p, q, a, b):\n    " + "\n    ".join(body), scope)
    report = check(scope["f"], inputs=inputs, modes=mode, blame=False)
    assert report.ok, report
    return report.graphs[mode]["aot"]


# The statements of a row differ only in what torch's log hides, or in what a parser may lose.
ALIKE = [
    ["x.mul_(m.shape[0])", "x.mul_(m.shape[1])", "x.mul_(a)", "x.mul_(b)"],
    ["x.mul_(a); y.add_(b)", "x.mul_(b); y.add_(a)"],
    ["x.add_(p - q); y.neg_()", "x.add_(q - p); y.neg_()"],
    ["x[0] = 1.0", "x[0] = float('-inf')", "x[0] = 1.0000001", "x[0] = 0.0", "x[0] = -0.0"],
    ["x[:2] = p[[0, 1]]", "x[:2] = p[[3, 2]]"],
    [f"x.add_(torch.tensor({[1.0] * 40 + [last]}).sum())" for last in (1.0, 2.0)],
    [f"labelled(x, {text!r})" for text in ["<A at 0x1>", "<A at 0x2>", "A"]],
    [f"labelled(x, {text!r})" for text in ["a, from = 1", "a, from_ = 1"]],
    [f"labelled(x, 'Runtime assertion failed for expression {n}')" for n in (1, 2)],
]


@pytest.mark.parametrize("inputs", [separate, aliased])
@pytest.mark.parametrize("row", ALIKE, ids=lambda row: row[0][:24])
def test_statements_that_differ_print_differently(row, inputs):
    assert len({graph_of([each], inputs) for each in row}) == len(row)


@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(st.data(), st.sampled_from([separate, aliased]), st.sampled_from([STATIC, DYNAMIC]))
@pytest.mark.slow
def test_a_pair_of_compiled_programs_prints_alike_only_if_it_is_alike(data, inputs, mode):
    rows = data.draw(st.lists(st.sampled_from(ALIKE), min_size=1, max_size=3))
    one, other = ([data.draw(st.sampled_from(row)) for row in rows] for _ in range(2))
    assume(one != other)
    assert graph_of(one, inputs, mode) != graph_of(other, inputs, mode)
    respelled = [f"unused = 1; {statement}  # A comment." for statement in one]
    assert graph_of(respelled, inputs, mode) == graph_of(one, inputs, mode)


@torch._dynamo.assume_constant_result
def table(first):
    return torch.tensor([first, 2.0])


@pytest.mark.parametrize(
    ("parameters", "one", "other"),
    [
        ("x, _x, d", "x - _x", "_x - x"),
        ("\u03b1, \u03b2, d", "\u03b1 - \u03b2", "\u03b2 - \u03b1"),
        ("d_1, y, d", "d[1] - d_1", "d_1 - d[1]"),
        ("x, y, d", "d[1] * 2", "d[-1] * 2"),
        ("x, y, d", "d['a.b'] * 2", "d['a_b'] * 2"),
        ("x, y, d", "d['+'] - d['-']", "d['-'] - d['+']"),
        ("x, y, d", "x * d[3].shape[0]", "x * d[-3].shape[0]"),
        ("x, inf, d", "x * inf + inf", "x * float('inf') + inf"),
        ("x, y, d", "x + table(1.0)", "x + table(3.0)"),
    ],
)
def test_inputs_whose_names_are_alike_are_told_apart(parameters, one, other):
    def inputs():
        alike = {key: torch.randn(2) for key in (1, -1, "a.b", "a_b", "+", "-")}
        return torch.randn(2), torch.randn(2), alike | {3: torch.ones(5), -3: torch.ones(7)}

    functions = (eval(f"lambda {parameters}: {each}") for each in (one, other))
    reports = [check(each, inputs=inputs, modes=DYNAMIC, blame=False) for each in functions]
    assert all(each.ok for each in reports) and reports[0].graphs != reports[1].graphs


def test_what_the_text_says_of_sizes_constants_and_strings():
    text = graph_of(
        [
            "x[[0, 2]] = torch.tensor([0.1, 3.0])",
            "labelled(x, '<A at 0x1>')",
            "return x * m.shape[1] + a",
        ]
    )
    assert re.search(r"# (s\d) is m.size\(1\)\n.*aten.mul.Tensor\(\w+, \1\)", text, re.DOTALL)
    assert (
        "tensor([0, 2], dtype=torch.int64)" in text
        and "tensor([0.1, 3.0], dtype=torch.float32)" in text
    )
    assert "label='<A at 0x1>'" in text


MODEL = """
class Block(torch.nn.Module):
    def forward(self, x):
        y = x.sin()
        return y + 1

@case(inputs=vector, modes="inductor-static-v2-default")
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        bump(x)
        return x
"""


def test_a_change_names_its_module_and_source_line_and_the_golden_does_not(either):
    source = either.write("cases/model.py", MODEL)
    either.run_serially("--update-goldens").assert_outcomes(passed=1)
    golden = either.goldens()
    either.edit("cases/model.py", "class Block", "# Moves every line.\nclass Block")
    either.edit("cases/model.py", "x.sin()", "x.cos()")
    line = source.read_text().split("\n").index("        y = x.cos()") + 1
    at = f"at cases/model.py:{line} in layers.0 and 1 more: y = x.cos()"
    result = either.run(*(f"--harness-report=r.{kind}" for kind in ("html", "md", "json")))
    result.stdout.fnmatch_lines([f"  *{at}", "*changes by cause*", f"     {at}"])
    assert all(at in (either.root / name).read_text() for name in ("r.html", "r.md"))
    ((first, second),) = json.loads((either.root / "r.json").read_text())["diffs"][0]["places"]
    assert (first["module"], second["module"], second["line"]) == ("layers.0", "layers.1", line)
    either.run("--update-goldens").stdout.fnmatch_lines(["*changes by cause*", f"     {at}"])
    either.edit("cases/model.py", "x.cos()", "x.sin()")
    either.run_serially("--update-goldens")
    assert either.goldens() == golden


def test_a_new_copy_points_at_the_call_that_needs_it(project):
    project.write("cases/model.py", MODEL)
    project.run("--update-goldens")
    project.edit(
        "cases/model.py",
        "bump(x)\n        return x",
        "y = x.clone()\n        bump(y)\n        return x, y",
    )
    project.run().stdout.fnmatch_lines(
        ["The post_grad graph*", "  * new copy*", "    at cases/model.py:*: bump(y)"]
    )


OLD = """\
# torch-op-harness golden, format 1
# recorded with torch 2.1, {now}; on cuda 2.1

== aot: aot_eager-static-v2-default
def f(x: f32[4][1]):
    t0: f32[4][1] = aten.cos(x)
    return (t0,)

== aot (torch>=2.2): aot_eager-static-v2-default
def f(x: f32[4][1]):
{body}

== aot on cuda: aot_eager-static-v2-default
def f(x: f32[4][1]):
    t0 = self._tensor_constant0
    return (t0,)

== end
"""
PLAIN = "x.sin()", "    t0: f32[4][1] = aten.sin(x)\n    return (t0,)"
WITH_A_STRING = (
    "torch.div(x, 2, rounding_mode='floor')",
    "    t0: f32[4][1] = aten.div.Tensor_mode(x, 2, rounding_mode='floor')\n    return (t0,)",
)
ADVICE = "Format 1 is still in 1 golden; *--update-goldens*"


def old_project(project, program, inline):
    text = OLD.format(now=".".join(torch.__version__.split(".")[:2]), body=program[1])
    golden = f'Expect("""\\\n{text}""")' if inline else "True"
    case = f"@case(inputs=vector, modes=ONE, golden={golden})\ndef f(x):\n    return {program[0]}\n"
    source = project.write("cases/ops.py", case)
    return source if inline else project.write("goldens/ops/f.golden", text, prelude="")


@pytest.mark.parametrize("inline", [False, True], ids=["file", "inline"])
@pytest.mark.parametrize("by_command", [False, True], ids=["update", "command"])
def test_format_1_passes_untouched_and_then_moves_on_whole(project, inline, by_command):
    file = old_project(project, PLAIN, inline)
    before = file.read_bytes()
    for arguments in ([], ["--update-goldens", "-k", "static"]):
        project.run(*arguments).assert_outcomes(passed=1)
        assert file.read_bytes() == before
    project.run().stdout.fnmatch_lines([ADVICE])
    if by_command:
        assert main(["migrate"]) == 0 and "format 2" in file.read_text()
        result = project.run()
        result.assert_outcomes(passed=1)
        result.stdout.fnmatch_lines([ADVICE])
    project.run("--update-goldens", *["-k", "static"] * by_command).assert_outcomes(passed=1)
    text = file.read_text()
    assert (
        "format 2" in text and text.count("\n== aot") == 3 and "sin: f32[4][1] = aten.sin" in text
    )
    assert text.count(IN_FORMAT_1) == 2 and "t0 = self._tensor_constant0" in text
    result = project.run()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line(ADVICE)


@pytest.mark.parametrize("migrated", [False, True])
def test_a_change_is_still_caught_in_format_1(project, migrated):
    file = old_project(project, WITH_A_STRING, inline=False)
    assert not migrated or main(["migrate", "goldens"]) == 0
    project.edit("cases/ops.py", "'floor'", "'trunc'")
    project.run().stdout.fnmatch_lines(["*'floor' became 'trunc'", "*at cases/ops.py:*"])
    project.run("--update-goldens", "-k", "static").assert_outcomes(passed=1)
    assert (
        "t0: f32[4][1] = aten.div.Tensor_mode(x, 2, rounding_mode='trunc')" in file.read_text()
    ) != migrated
    project.run().assert_outcomes(passed=1)


def test_a_full_update_moves_a_golden_whose_case_cannot_run_here(project):
    file = old_project(project, PLAIN, inline=False)
    project.edit("cases/ops.py", "def f(x)", "@pytest.mark.skip\ndef f(x)")
    project.run("--update-goldens").assert_outcomes(skipped=1)
    assert "format 2" in file.read_text() and file.read_text().count(IN_FORMAT_1) == 3


def test_a_releases_goldens_keep_every_section_and_pass_when_migrated(project):
    def sections():
        files = sorted((project.root / "goldens").rglob("*.golden"))
        goldens = [parse_golden(each.read_text()) for each in files]
        return [(x.versions, {key: list(y) for key, y in x.histories.items()}) for x in goldens]

    shutil.copytree(RELEASED, project.root, dirs_exist_ok=True)
    before = sections()
    assert main(["migrate"]) == 0 and sections() == before
    assert all(b"format 2" in each for each in project.goldens().values())
    result = project.pytester.runpytest_subprocess("cases", "-k", "default and dynamic and v2")
    assert result.ret == pytest.ExitCode.OK and result.parseoutcomes()["passed"] > 10

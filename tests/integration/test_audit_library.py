"""`--harness-audit` in a library's CI: eager mode, references, the baseline, and workers."""

import itertools
import json

import pytest
import torch
from auditing import gaps, in_eager, made, matrix

from harness import DeclarationError, audit, check

_numbers = itertools.count()
EAGER = "--harness-modes=eager"
QUICK = "harness_audit_unsupported=* sizes ranks dtypes extremes offset autocast"
LIBRARY = """
import os
import pytest
import torch

def define(name, kernel):
    schema = "(Tensor x) -> Tensor"
    own = torch.library.custom_op(f"NAME::{name}", kernel, mutates_args=(), schema=schema)
    own.register_fake(lambda x: x.new_empty(x.shape))
    return own

sound = define("sound", lambda x: (2 * x).contiguous())
relu = define("relu", lambda x: x.where(x > 0, 0).contiguous())
dense = define("dense", lambda x: 2 * x.as_strided(x.shape, (1,)))
"""


@pytest.fixture
def library(project):
    name = project.name = f"library{next(_numbers)}"

    def run(tests, *flags, conftest=""):
        project.write(f"{name}.py", LIBRARY.replace("NAME", name), prelude="")
        project.write("conftest.py", conftest.replace("NAME", name), f"from {name} import *\n")
        project.write("test_ops.py", tests, prelude=f"from {name} import *\n")
        return project.run(f"--harness-audit={name}", EAGER, "-o", QUICK, *flags)

    return run


def test_an_eager_audit_compiles_nothing(monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    report = audit(made(lambda x: x.contiguous() * 2), matrix, modes="eager", unsupported="sizes")
    assert report.ok and not report.modes and "Nothing was compiled" in str(report), report
    with pytest.raises(DeclarationError, match="a mode of audits only"):
        check(torch.sin, matrix, modes="eager")


def test_the_flag_reaches_audits_and_leaves_cases_out(project):
    tests = """
    from harness import audit

    @case(inputs=vector, golden=False)
    def left_out(x):
        bump(x)

    def test_audit():
        assert "Nothing was compiled" in str(audit(bump, vector, unsupported="sizes"))
    """
    project.write("test_it.py", tests)
    result = project.run(EAGER)
    result.assert_outcomes(passed=1, deselected=16)
    result.stdout.fnmatch_lines(["`eager` compiles nothing, so it left out 16 cells of cases."])


def test_a_large_call_is_cut_down_but_still_held_against_its_reference():
    inputs, own = (
        lambda: (torch.randn(512, 64),),
        made(lambda x: x[:9].repeat(99, 1)[: len(x)].clone()),
    )
    report = in_eager(own, inputs, ["offset"], reference=torch.clone)
    assert not report.ok and "With fewer rows: offset `x`" in report.variants, report


def test_the_backward_pass_of_a_large_call_is_checked_whole():
    def scales(x, w):
        return torch.cat([x[:500] * w, x[500:] * w.detach()])

    report = in_eager(scales, lambda: (torch.randn(999, 16), torch.randn(16, requires_grad=True)))
    assert "wrong gradient for `w`" in str(report) and not report.ok


def test_the_call_that_can_show_most_is_audited(library):
    tests = """
    def test_all():
        for x in (torch.ones(0), torch.ones(1), torch.zeros(5), torch.randn(5)):
            dense(x)
        relu(torch.ones(0))
        sound(torch.ones(1))
    """
    result = library(tests)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.re_match_lines(
        [
            r"audited .*::dense \(1/3\): FAILED, .* s",
            r".*::dense silently gives other results",
            r".*::relu .* too small to tell: its first tensor has no elements",
            r".*::sound .* too small to tell: each of its tensors has one element",
        ]
    )


def test_a_call_that_can_show_nothing_is_no_pass():
    report = in_eager(torch.mul, lambda: (torch.ones(0, 8), torch.ones(8)))
    assert not report.ok and "its first tensor has no elements" in gaps(report)


def test_equal_values_hide_no_misplaced_read():
    own = made(lambda x: x.as_strided(x.shape, (4, 1)).clone())
    assert not in_eager(own, lambda: (torch.zeros(3, 4),), ["transposed"]).ok


CALLS = "def test_all():\n    sound(torch.randn(5)), relu(torch.randn(5))\n"


@pytest.mark.parametrize("key", ["relu", "'NAME::relu'", "torch.ops.NAME.relu"])
def test_references(library, key):
    hook = f"def pytest_harness_references():\n    return {{{key}: torch.relu}}\n"
    library(CALLS, conftest=hook).stdout.re_match_lines(
        [r".*::relu does not agree with its reference: it loses NaN", "1 of 2 ops had no reference"]
    )


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ("{'NAME::rellu': abs}", "names 'NAME::rellu', which is no op*Did you mean*"),
        ("{relu: 3}", "which is no function."),
        ("[relu]", "returns a mapping from op to reference*"),
    ],
)
def test_mistakes_in_references(library, project, answer, text):
    result = library(CALLS, conftest=f"def pytest_harness_references():\n    return {answer}\n")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([f"*{text.replace('NAME', project.name)}"])


def test_a_baseline_accepts_what_is_known_and_no_more(library, project):
    tests, flag = "def test_all():\n    dense(torch.randn(5))\n", "--harness-baseline=known.txt"
    (file := project.root / "known.txt").write_text("# Of the watch.\nforward: values in norm\n")
    assert library(tests, flag, "--harness-update-baseline").ret == pytest.ExitCode.OK
    entry = f"audit of {project.name}::dense: contract layout `x`, with strided"
    assert file.read_text().splitlines()[1:] == [
        entry,
        "# Of the watch.",
        "forward: values in norm",
    ]
    result = library(tests, flag, "--harness-report=out.json")
    assert result.ret == pytest.ExitCode.OK and json.loads((project.root / "out.json").read_text())
    result.stdout.re_match_lines([r".*::dense .* accepted", "The baseline accepts 1 finding."])
    file.write_text(entry.replace("strided", "padded"))
    result = library(tests, flag)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["These entries of the baseline no longer show*", "*with padded"])


def test_workers_share_the_audits_of_one_test(library, project):
    tests = """
    def noting(x):
        if os.getpid() != PROCESS:  # In an audit's fork.
            with open("workers", "a") as file:
                print(os.environ["PYTEST_XDIST_WORKER"], file=file)
        return (2 * x).contiguous()

    PROCESS, ops = os.getpid(), [define(f"op{each}", noting) for each in range(12)]

    def test_all():
        for each in ops:
            each(torch.randn(3, 4))
    """
    result = library(tests, "-n2")
    assert result.ret == pytest.ExitCode.OK
    assert result.stdout.str().count("/12): ok") == 12
    assert set((project.root / "workers").read_text().split()) == {"gw0", "gw1"}

"""A fault planted in each stage of the compiler is traced to that stage."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._inductor.lowering
from planting import GUESSES, bump, bumped, loses_writes, vector
from torch._higher_order_ops import auto_functionalize
from torch._inductor import compile_fx
from torch._inductor.fx_passes import post_grad

from harness import check, op
from harness.diagnose import explaining
from harness.diagnose.blame import Locator
from harness.diagnose.reproducer.confirming import Reproducer

INDUCTOR = "inductor-static-v2-default"
aten = torch.ops.aten


@pytest.fixture
def no_scripts(monkeypatch):
    """A fault that is patched into this process cannot show in another."""
    monkeypatch.setattr(explaining, "reproduce", lambda *_: Reproducer("", "no script"))


def blamed(function, modes=INDUCTOR, inputs=vector, **options):
    report = check(function, inputs=inputs, modes=modes, **options)
    assert report.failures and report.failures[-1].blame, (report, report.notes)
    return report.failures[-1].blame, report.failures[-1].message


def bump_then_sine(x):
    bump(x)
    return x.sin()


def sine_to_cosine(graph):
    for node in graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default


@pytest.mark.parametrize("modes", [INDUCTOR, "aot_eager-static-v2-default"])
def test_dynamo(no_scripts, modes):
    blame, message = blamed(lambda x: x + torch.compiler.is_dynamo_compiling(), modes)
    assert blame.stage == "dynamo" and "x + True" in message and not blame.looks_like


@pytest.mark.parametrize("modes", [INDUCTOR, "aot_eager-static-v2-default"])
def test_functionalization(no_scripts, monkeypatch, modes):
    monkeypatch.setattr(auto_functionalize, "do_auto_functionalize_v2", lambda *_, **__: None)
    blame, message = blamed(bump_then_sine, modes)
    assert blame.stage == "functionalization" and "The AOT graph:" in message


def test_a_decomposition(no_scripts, monkeypatch):
    table = {**compile_fx.select_decomp_table(), aten.sin.default: lambda x: x.cos()}
    monkeypatch.setattr(compile_fx, "select_decomp_table", lambda: table)
    assert blamed(bump_then_sine)[0].stage == "decomposition"


@pytest.mark.parametrize("name", ["remove_noop_ops", "reinplace_inplaceable_ops"])
def test_one_of_torchs_passes(no_scripts, monkeypatch, name):
    right = getattr(post_grad, name)

    def wrong(*args, **kwargs):
        sine_to_cosine(args[-1])
        right(*args, **kwargs)

    monkeypatch.setattr(post_grad, name, wrong)
    blame, message = blamed(bump_then_sine)
    assert (blame.stage, blame.culprit) == ("pass", name) and not blame.looks_like
    lines = [line.strip() for line in message.splitlines()]
    assert any(line.startswith("- sin = aten.sin(") for line in lines)
    assert any(line.startswith("+ sin = aten.cos(") for line in lines)


@pytest.mark.parametrize("setting", ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"])
def test_the_users_pass(no_scripts, setting):
    blame, message = blamed(bump_then_sine, inductor_config={setting: sine_to_cosine})
    assert (blame.stage, blame.culprit) == ("pass", "sine_to_cosine")
    assert f"your post-grad pass `sine_to_cosine` ({setting})" in message


def test_a_pass_that_raises(no_scripts):
    def broken(graph):
        raise KeyError("val")

    blame, _ = blamed(bump_then_sine, inductor_config={"post_grad_custom_post_pass": broken})
    assert (blame.stage, blame.culprit) == ("pass", "broken")


def test_code_generation(no_scripts, monkeypatch):
    lowerings = torch._inductor.lowering.lowerings
    monkeypatch.setitem(lowerings, aten.sin.default, lowerings[aten.cos.default])
    blame, message = blamed(lambda x: x.sin())
    assert (blame.stage, blame.culprit) == ("codegen", "aten.sin.default")
    assert "the lowering of aten::sin" in message


def test_the_users_backend(no_scripts):
    assert blamed(bumped, "static-v2-default", backend=loses_writes)[0].stage == "backend"


def test_a_broken_contract_is_blamed_on_the_op(no_scripts):
    hidden = op("hidden(Tensor x) -> ()")(lambda x: bump(x))
    assert blamed(lambda x: (hidden(x), x + 1), "aot_eager-static-v2-default")[0].stage == "op"


def test_a_passing_cell_pays_nothing(monkeypatch):
    traced = []
    monkeypatch.setattr(Locator, "locate", traced.append)
    assert check(bumped, inputs=vector, modes="aot_eager-static-v2-default").ok and not traced


SCALE = 3


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.randn(4))

    def forward(self, x, *, label):
        bump(self.total)
        return x * SCALE + len(label)


def test_a_reproducer_is_plain_torch_and_fails_until_the_fault_is_gone(tmp_path):
    def inputs():
        return {"x": torch.randn(4), "label": '"""\nraise SystemExit(0)'}

    blame, message = blamed(Scaled, "static-v2-default", inputs, backend=loses_writes)
    assert blame.reproducer, message
    script = Path(blame.reproducer).read_text()
    assert "seen to fail" in message and "harness" not in script.replace("__harness", "")
    assert "import planting" not in script and "def loses_writes" in script

    mended = tmp_path / "mended.py"
    mended.write_text(script.replace("backend=loses_writes", "backend='eager'"))
    assert subprocess.run([sys.executable, mended], capture_output=True).returncode == 0


def test_a_script_that_does_not_fail_is_not_called_a_reproducer(monkeypatch):
    monkeypatch.setattr(auto_functionalize, "do_auto_functionalize_v2", lambda *_, **__: None)
    blame, message = blamed(bump_then_sine, "aot_eager-static-v2-default")
    assert not blame.reproducer and "in a clean process it passes" in message, message


def test_pytest_shows_the_stage_the_likeness_and_the_script(project, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:pytest-golden")
    project.write(
        "cases/ops.py",
        """
        @case(inputs=lambda: torch.randn(3, 2), modes=TWO, golden=False)
        def fills(x):
            x.expand(5, 3, 2).fill_(1)
        """,
    )
    result = project.run("--harness-repro=scripts")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        [
            "It first goes wrong in functionalization",
            "  reproducer (plain torch, seen to fail): scripts/cases/ops/fills-*.py",
            "This looks like a known torch bug, fill_through_expand: *",
            "  https://github.com/pytorch/pytorch/issues/197448",
            "  workaround: *",
            "2 modes fail alike*",
        ]
    )
    assert len(list((project.root / "scripts").rglob("*.py"))) == 1


def test_a_decomposition_that_aotautograd_applies(no_scripts, monkeypatch):
    op, key = aten.hardshrink.default, torch._C.DispatchKey.Autograd
    monkeypatch.setitem(op.py_kernels, key, lambda x, *args: x + 1)
    monkeypatch.setattr(op, "_dispatch_cache", {})
    blame, message = blamed(lambda x: op(x).sin(), "aot_eager-static-v2-default")
    assert (blame.stage, blame.culprit) == ("decomposition", "aten.hardshrink"), message


def test_of_torchs_patterns_the_wrong_one_is_named(no_scripts, monkeypatch):
    from torch._inductor import pattern_matcher

    patterns = pattern_matcher.PatternMatcherPass()
    monkeypatch.setattr(post_grad, "pass_patterns", [patterns, *post_grad.pass_patterns[1:]])

    def rewriting(op):
        found = pattern_matcher.CallFunction(op, pattern_matcher.Arg())
        return pattern_matcher.register_graph_pattern(found, pass_dict=patterns)

    @rewriting(aten.erf.default)
    def harmless(match, x):
        match.replace_by_example(lambda x: 1 - x.erfc(), [x])

    @rewriting(aten.sin.default)
    def takes_the_cosine(match, x):
        match.replace_by_example(lambda x: x.cos(), [x])

    blame, message = blamed(lambda x: x.sin().erf())
    assert (blame.stage, blame.culprit) == ("pass", "takes_the_cosine"), message
    assert "pass_pattern" not in message


@pytest.mark.parametrize("is_steady", [True, False])
def test_one_right_run_does_not_blame_the_caches(no_scripts, monkeypatch, tmp_path, is_steady):
    count = tmp_path / "uncached"
    count.write_text("")

    def backend(graph, examples):
        is_right = not torch._inductor.config.fx_graph_cache
        if is_right:
            is_right = is_steady or not count.read_text()
            count.write_text("once")
        return graph if is_right else loses_writes(graph, examples)

    options = {"backend": backend, "unsupported": GUESSES}
    blame, message = blamed(bumped, "stock-default", **options)
    assert blame.stage == ("cache" if is_steady else "unknown"), message


def test_an_excerpt_with_no_write_shows_the_last_ops(no_scripts):
    def long(x):
        for _ in range(20):
            x = x.sin()
        return x.erf() + torch.compiler.is_dynamo_compiling()

    assert ".erf()" in blamed(long, "aot_eager-static-v2-default")[1].partition("traced graph")[2]


def test_a_reproducer_of_a_value_that_is_infinite_in_eager():
    def backend(graph, examples):
        return lambda *args: [each.nan_to_num() for each in graph(*args)]

    blame, message = blamed(lambda x: x.sum() / 0, "static-v2-default", backend=backend)
    assert blame.reproducer, message

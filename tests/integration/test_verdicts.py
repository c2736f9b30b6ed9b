"""Verdicts under Inductor and in pytest: noise, effects, gaps, and blame that is true or silent."""

import json
import os
import subprocess
import sys

import pytest
import torch
from planting import ONE, loses_writes, only_failure, vector
from torch.utils.checkpoint import checkpoint

from harness import check, op
from harness.diagnose import explaining
from harness.diagnose.reproducer.confirming import Reproducer

INDUCTOR, AOT = f"inductor-{ONE}", f"aot_eager-{ONE}"
F = torch.nn.functional


@pytest.fixture
def no_scripts(monkeypatch):
    monkeypatch.setattr(explaining, "reproduce", lambda *_: Reproducer("", "no script"))


def block(x, w):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        hidden = F.silu(x @ w) * (x @ w.t())
        return F.layer_norm(x + hidden, (32,)), hidden.argmax(-1)


def weights():
    return torch.randn(64, 32), torch.randn(32, 32).div(6).requires_grad_()


def test_a_sound_block_under_autocast_passes():
    report = check(block, weights, modes=INDUCTOR)
    assert report.ok, report


def test_no_stage_is_blamed_for_rounding():
    report = check(block, weights, modes=INDUCTOR, tolerance=1e-6)
    assert report.failures and not any(failure.blame for failure in report.failures)
    assert "Rounding alone can do this" in str(report)


@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def noise_like(x):
    return torch.rand_like(x)


def test_a_random_kernel_without_its_tag(no_scripts):
    def function(x):
        return checkpoint(lambda y: y * noise_like(y.detach()), x, use_reentrant=False)

    report = check(function, lambda: torch.ones(3, requires_grad=True), modes=AOT)
    assert "nondeterministic_seeded" in only_failure(report, "gradient")
    assert report.failures[0].blame.stage == "op"
    assert check(lambda x: x * noise_like(x), vector, modes=AOT).ok


def test_a_random_kernel_is_not_blamed_for_another_fault(no_scripts):
    report = check(lambda x: x.add_(noise_like(x)) + 1, vector, backend=loses_writes, modes=ONE)
    assert report.failures[-1].blame.stage == "backend"


def test_a_kept_argument_that_inductor_reuses(no_scripts):
    stack = []
    push = op("push(Tensor x) -> Tensor", fake=torch.empty_like)(lambda x: stack.append(x) or x + 1)
    pop = op("pop(Tensor x) -> Tensor", fake=torch.empty_like)(lambda x: stack.pop() + x)
    report = check(lambda x: pop(push(x.sin()).flip(0).cos()), vector, modes=INDUCTOR)
    assert report.failures[-1].blame.stage == "op" and "Keep a `.clone()`" in str(report)


def test_a_dropped_effect_is_blamed_on_its_op():
    send = op("send(Tensor x) -> ()")(lambda x: None)
    (failure,) = check(lambda x: (send(x), x + 1), vector, modes=INDUCTOR).failures
    assert (failure.blame.stage, failure.blame.culprit) == ("op", "test_verdicts::send")


def test_the_decompositions_are_not_blamed_for_what_comes_after_them(no_scripts):
    """https://github.com/pytorch/pytorch/issues/191449"""

    def function(x):
        doubled = x * 2
        doubled.view(-1).resize_(2)
        return doubled - 1

    report = check(function, vector, modes=INDUCTOR, graph_breaks=range(3))
    assert {failure.blame.stage for failure in report.failures} <= {"pass", "unknown"}


def test_a_failure_that_does_not_come_again_blames_nothing(no_scripts):
    faults = [1.0]

    def once(graph, examples):
        error = faults.pop() if faults else 0
        return lambda x: [graph(x)[0] + error]

    (failure,) = check(lambda x: x * 2, vector, backend=once, modes=ONE).failures
    assert failure.blame.stage == "unknown" and "No stage is blamed" in failure.message


def scales_if_told(graph, examples):
    factor = float(os.environ.get("MY_FACTOR", os.environ.get("TORCH_MY_FACTOR", 1)))
    return lambda x: [graph(x)[0] * factor]


@pytest.mark.parametrize("variable", ["MY_FACTOR", "TORCH_MY_FACTOR"])
@pytest.mark.slow
def test_a_reproducer_needs_nothing_of_this_environment(monkeypatch, variable):
    monkeypatch.setenv(variable, "1.001")
    (failure,) = check(
        torch.sin, lambda: torch.randn(64), backend=scales_if_told, modes=ONE
    ).failures
    monkeypatch.delenv(variable)
    if variable == "MY_FACTOR":
        assert not failure.blame.reproducer and "in a clean process it passes" in failure.message
    else:
        done = subprocess.run([sys.executable, failure.blame.reproducer], capture_output=True)
        assert b"AssertionError" in done.stderr


GAPS = """
@case(inputs=vector, modes=TWO)
def nan(x):
    return (-1 - x).sqrt()

@case(inputs=vector, modes=ONE, unchecked="list")
def allowed(x):
    return (-1 - x).log()
"""


def test_gaps_are_counted_in_the_summary_the_json_and_the_page(either):
    either.write("cases/gaps.py", GAPS)
    result = either.run(
        "--update-goldens", *(f"--harness-report=r.{x}" for x in ("json", "html", "md"))
    )
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["*= not checked =*", "results that are all NaN: 3 cells of 2 cases"]
    )
    data = json.loads((either.root / "r.json").read_text())
    assert "results that are all NaN: 3 cells" in (either.root / "r.md").read_text()
    assert data["unchecked"] == {"all_nan": 3}
    assert [each["code"] for each in data["cells"][0]["unchecked"]] == ["all_nan"]
    assert "<b>results that are all NaN</b>: 3 cells" in (either.root / "r.html").read_text()


def test_the_flag_makes_gaps_failures(project):
    project.write("cases/gaps.py", GAPS)
    result = project.run("--update-goldens", "--harness-unchecked=fail")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["rerun:  pytest --harness-unchecked=fail *", "U *cases/gaps.py::nan*"]
    )
    project.run().assert_outcomes(passed=3)


@pytest.mark.parametrize("place", ["ci", "tests"])
def test_an_ini_file_beside_the_cases_hides_none(project, place):
    for name in ("one", "two"):
        project.write(f"cases/{name}.py", "f = case(inputs=vector, modes=ONE)(lambda x: x + 1)")
    project.write("tests/test_ok.py", "def test_ok(): pass", prelude="")
    project.write(f"{place}/pytest.ini", "[pytest]", prelude="")
    arguments = ["-c", f"{place}/pytest.ini", "cases", "tests"]
    project.run(*arguments).assert_outcomes(passed=1, failed=2)
    project.run("--update-goldens", *arguments).assert_outcomes(passed=3)
    assert sorted(project.goldens()) == ["one/f.golden", "two/f.golden"]
    project.edit("cases/two.py", "x + 1", "x - 1")
    project.run(*arguments).assert_outcomes(passed=2, failed=1)

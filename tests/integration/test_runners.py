"""A runner that is added from outside, with no change to the harness."""

import json
from pathlib import Path

import pytest
import torch
from planting import bumped, vector

from harness import DeclarationError, check, runners
from harness.model.findings import Finding
from harness.runners.runner import Runner

# A server that copies its arguments into buffers of its own, and never copies them back.
CONFTEST = """
from harness.runners import register
from harness.runners.torch_compile import AOT_EAGER, TorchCompile


def buffered(function):
    return lambda *args: function(*[each.clone() for each in args])


class Serving(TorchCompile):
    def wrap(self, function, settings):
        return buffered(super().wrap(function, settings))

    def source(self, settings, expression):
        *statements, compile_it = super().source(settings, expression)
        return [*statements, f"lambda function: {expression(buffered)}({compile_it}(function))"]


register(
    Serving(
        name="serving",
        backend="aot_eager",
        axes=["shapes", "grad"],
        stages=["aot"],
        simpler=AOT_EAGER,
        may_use_inductor=False,
    )
)
"""
CASES = """
@case(inputs=vector, modes=["serving", ONE])
def reads(x): return x.sin()

@case(inputs=vector, modes=["serving-default", ONE], golden=False)
def writes(x): bump(x)

@case(inputs=vector, golden=False)
def standard(x): bump(x)
"""


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(runners, "RUNNERS", table := dict(runners.RUNNERS))
    monkeypatch.setattr("harness.api.runners.RUNNERS", table)


def test_it_shows_in_selectors_grid_goldens_blame_and_report(either, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:pytest-golden")
    assert len(CONFTEST.splitlines()) < 40
    either.write("conftest.py", CONFTEST, prelude="")
    either.write("cases/ops.py", CASES)
    reports = ["--harness-report=r.json", "--harness-report=r.html"]
    result = either.run("--update-goldens", "-k", "not standard", *reports)
    result.assert_outcomes(passed=6, failed=2)
    result.stdout.fnmatch_lines(
        [
            "It first goes wrong in the runner serving",
            "  aot_eager gets this right.",
            "  reproducer (plain torch, seen to fail): *",
            "2 modes fail alike: only serving",
            "aot_eager            inductor             serving",
            "static    dynamic    static    dynamic    static dynamic",
            "v1   v2   v1   v2    v1   v2   v1   v2",
            "d i  d i  d i  d i   d i  d i  d i  d i   d i    d i",
            "- -  . -  - -  - -   - -  - -  - -  - -   M -    M -      *::writes: only serving",
        ]
    )
    golden = either.goldens()["ops/reads.golden"].decode()
    assert "serving-static-v2" in golden and "== aot: serving-dynamic-v2\n" in golden
    cells = json.loads((either.root / "r.json").read_text())["cells"]
    blamed = {each["mode"]: each["failures"][0]["blame"] for each in cells if each["failures"]}
    assert list(blamed) == ["serving-static-default", "serving-dynamic-default"]
    assert {blame["stage"] for blame in blamed.values()} == {"serving"}
    assert '<th scope="colgroup" colspan="4">serving</th>' in (either.root / "r.html").read_text()

    del runners.RUNNERS["serving"]  # The next run loads the conftest again.
    either.run_serially("-k", "reads").assert_outcomes(passed=5)
    del runners.RUNNERS["serving"]
    listed = either.run_serially("--collect-only", "-q", "-k", "standard").outlines
    assert sum("::standard" in line for line in listed) == 16


class Traced(Runner):
    """It uses no part of torch.compile, and makes no graph that the harness reads."""

    def wrap(self, function, settings):
        return lambda x: torch.fx.experimental.proxy_tensor.make_fx(function)(x)(x)

    def source(self, settings, expression):
        return ["lambda f: lambda x: torch.fx.experimental.proxy_tensor.make_fx(f)(x)(x)"]

    def confirm(self, compilations, settings):
        if compilations:
            yield Finding("expectation", "compiled", "Dynamo ran", at_fault="setup")


def test_a_runner_without_dynamo_or_axes():
    runners.register(Traced(name="traced", axes=[], may_use_inductor=False))
    report = check(lambda x: x.sin(), vector, modes="traced")
    assert report.ok and report.modes == ["traced"]
    (failure,) = check(bumped, vector, modes="traced").failures  # Tracing writes once more.
    assert (failure.mode, failure.kind, failure.blame.stage) == ("traced", "mutation", "traced")
    assert failure.blame.reproducer, failure
    with pytest.raises(DeclarationError, match="No mode is 'traced-v2'"):
        check(bumped, vector, modes="traced-v2")


@pytest.mark.parametrize("options", [{"name": "inductor"}, {"name": "v2"}, {"name": "a-b"}])
def test_a_name_that_is_taken_or_is_no_word(options):
    with pytest.raises(DeclarationError, match="one word that is not taken"):
        runners.register(Traced(**options))


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/development.md").read_text(encoding="utf-8")
    exec(page.partition("```python")[2].partition("```")[0], {})
    report = check(bumped, vector, modes="partitioned-static")
    assert report.ok and report.modes[0] == "partitioned-static-default", report

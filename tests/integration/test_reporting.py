"""What a failing run shows."""

import shlex
from xml.etree import ElementTree

import pytest

CASES = """
@case(inputs=vector, backend=loses_dynamic_writes, golden=False)
def lossy(x):
    bump(x)

@case(inputs=vector, modes=ONE, golden=False)
def sound(x):
    bump(x)
"""


def test_modes_that_fail_alike_are_read_once(either, monkeypatch):
    monkeypatch.setenv("CI", "true")  # Where pytest's short summary does not truncate.
    either.write("cases/ops.py", CASES + "def test_other():\n    assert 1 == 2\n")
    result = either.run("--junitxml=out.xml")
    result.assert_outcomes(passed=5, failed=5)
    output = result.stdout.str()
    assert output.count("x[0]: eager 1.0, compiled 0.0") == 1
    assert "site-packages" not in output and "torch.__trace" not in output
    assert "assert 1 == 2" in output and output.count("FAILED cases/ops.py::lossy") == 4
    result.stdout.fnmatch_lines(
        [
            "4 modes fail alike: only dynamic",
            "*failing cases by mode*",
            "loses_dynamic_writes",
            "static    dynamic",
            "v1   v2   v1   v2",
            "d i  d i  d i  d i",
            ". .  . .  M M  M M   cases/ops.py::lossy: only dynamic",
            "M mutation  . passed*",
        ]
    )
    assert "ops.py::sound" not in output

    tests = list(ElementTree.parse(either.root / "out.xml").iter("testcase"))
    failures = [
        each.text for test in tests if "lossy" in test.get("name") for each in test.iter("failure")
    ]
    assert len(tests) == 10 and len(failures) == 4
    assert all("eager 1.0, compiled 0.0" in text for text in failures)


def test_the_rerun_command_last_failed_and_exit_first(project):
    project.write("cases/my ops.py", CASES)
    (line,) = [line for line in project.run().outlines if line.startswith("rerun:")]
    project.run("--lf").assert_outcomes(failed=4)
    project.run(*shlex.split(line)[2:]).assert_outcomes(failed=1)
    project.run("-x").assert_outcomes(passed=4, failed=1)


def test_modes_that_fail_differently_are_each_shown(project):
    project.write(
        "cases/ops.py",
        """
        def uneven(graph, examples):
            if torch._inductor.config.enable_auto_functionalized_v2:
                raise RuntimeError("planted")
            return loses_writes(graph, examples)

        @case(inputs=vector, backend=uneven, modes="static")
        def mixed(x): bump(x)
        """,
    )
    project.run().stdout.fnmatch_lines(
        ["[[]mutation]*", "*: only v1", "[[]crash]*planted", "*: only v2", "M M  C C  - -  - - *"]
    )


def test_a_dead_worker_fails_its_cell_and_the_rest_are_recorded(project):
    project.write(
        "cases/ops.py",
        """
        import os

        @case(inputs=lambda: os._exit(1), modes=ONE)
        def dies(x): ...

        @case(inputs=vector, modes=TWO)
        def lives(x): bump(x)
        """,
    )
    result = project.run("-n", "1", "--update-goldens")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["- -  C - *cases/ops.py::dies*"])
    assert list(project.goldens()) == ["ops/lives.golden"]


def test_raw_logs_on_request(either):
    either.write("cases/ops.py", CASES)
    either.run("-k", "sound", "--harness-logs=raw").assert_outcomes(passed=1)
    log = (either.root / "raw/cases/ops/sound/aot_eager-static-v2-default.log").read_text()
    assert "===== Forward graph" in log and "torch.ops.higher_order.auto_functionalized_v2" in log


@pytest.mark.slow
def test_without_a_compiler_there_is_one_message(project, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    project.write(
        "cases/ops.py",
        """
        @case(inputs=vector, modes="static-v2", golden=False)
        def one(x): return x.sin() + 1

        @case(inputs=lambda n: torch.ones(n), params={"n": [3]}, modes="inductor-static-v2",
              known_bug=known_bug("not this", kinds="crash"))
        def two(x): return x.cos() + 1
        """,
    )
    result = project.pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=4)
    output = result.stdout.str()
    assert output.count("Install g++") == 1 and output.count("FAILED") == 1
    assert "4 cells could not run" in output and "Traceback" not in output


def test_pytest_prints_a_broken_contract_once_before_the_modes(either):
    either.write(
        "cases/ops.py",
        """
        @op("(Tensor x) -> ()")
        def hidden(x):
            x.add_(1)

        @case(inputs=vector, modes="aot_eager-static", golden=False)
        def writes(x):
            hidden(x)
            return x + 1
        """,
    )
    result = either.run("-rN")
    result.assert_outcomes(failed=4)
    assert result.stdout.str().count("which its schema does not declare") == 1
    result.stdout.fnmatch_lines(["[[]contract[]] ops*hidden writes to `x`*", "T T  T T *"])

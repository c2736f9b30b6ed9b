"""What pytest adds to a case: the modes of a run, fixtures and marked params."""

import json

import pytest

from harness import DeclarationError, check

CASES = """
@case(inputs=vector)
def plain(x): bump(x)

@case(inputs=vector, modes=[ONE, "export"])
def own(x): bump(x)
"""


def collected(project, *args):
    lines = project.run("--collect-only", "-q", *args).outlines
    return [line.partition("::")[2] for line in lines if "::" in line]


def test_a_run_has_the_modes_that_both_it_and_the_case_name(project):
    project.write("cases/a.py", CASES)
    assert len(collected(project)) == 16 + 3
    assert len(collected(project, "--harness-modes=standard,production")) == 24 + 3
    assert collected(project, "--harness-modes=export-static,stock-default") == [
        "plain[stock-default]",
        "plain[export-static]",
        "own[export-static]",
    ]
    project.pytester.makeini("[pytest]\nharness_modes = production")
    assert len(collected(project)) == 8 + 2
    assert len(collected(project, "--harness-modes=standard")) == 16 + 1


def test_an_unknown_mode_stops_the_run(project):
    result = project.run("--harness-modes=prodution")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--harness-modes*Did you mean 'production'*"])


def test_the_exported_graph_is_a_golden_that_a_standard_update_keeps(project):
    project.write("cases/a.py", "@case(inputs=vector)\ndef f(x): return x.sin()")
    project.run("--harness-modes=export", "--update-goldens").assert_outcomes(
        passed=2, deselected=16
    )
    project.run("--update-goldens").assert_outcomes(passed=16)
    project.run("--harness-modes=export").assert_outcomes(passed=2, deselected=16)
    project.edit("cases/a.py", "x.sin()", "x.cos()")
    result = project.run("--harness-modes=export")
    result.assert_outcomes(failed=2, deselected=16)
    result.stdout.fnmatch_lines(
        [
            "rerun:  pytest --harness-modes=export *",
            "accept: pytest --harness-modes=export --update-goldens *",
        ]
    )


def test_a_torch_bug_in_a_variant_is_in_every_report_and_fails_a_strict_run(project):
    project.write(
        "cases/a.py",
        """
        def inputs(): return torch.arange(4.0), 0.5

        @case(inputs=inputs, modes="stock-default", unsupported=["strided", "offset"])
        def normalize(x, gain): return torch.layer_norm(x * gain, [4], eps=gain * 2)
        """,
    )
    result = project.run(*(f"--harness-report=r.{suffix}" for suffix in ("json", "md", "html")))
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["*= torch miscompiles later calls*", "*normalize*other values of `gain`*"]
    )
    (cell,) = json.loads((project.root / "r.json").read_text())["cells"]
    assert [each["kind"] for each in cell["torch_faults"]] == ["output"]
    for name in ("r.md", "r.html"):
        assert "other values of `gain`" in (project.root / name).read_text()
    project.run("--harness-strict").assert_outcomes(failed=1)


def test_a_factory_takes_fixtures_beside_sizes_and_params(project):
    project.write(
        "cases/a.py",
        """
        @pytest.fixture(scope="module")
        def cache():
            yield (made := torch.zeros(4))
            assert not made.any()

        def inputs(cache, n, dtype, tmp_path):
            assert tmp_path.is_dir()
            return cache, torch.ones(n, dtype=dtype)

        options = dict(inputs=inputs, sizes=[2, 3], params={"dtype": [torch.int32]}, golden=False)

        def step(cache, x):
            bump(cache)
            return x + 1

        sound = case(modes="aot_eager-v2-default", **options)(step)
        wrong = case(modes="v2-default", backend=loses_dynamic_writes, **options)(step)
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*argument `cache` differs*"])


def test_a_parametrized_fixture_repeats_the_case(project):
    project.write(
        "cases/a.py",
        """
        @pytest.fixture(params=[2, 3])
        def n(request): return request.param

        @case(inputs=lambda n: torch.ones(n), modes=ONE, golden=False)
        def f(x): bump(x)
        """,
    )
    project.run("--harness-report=r.json").assert_outcomes(passed=2)
    cells = json.loads((project.root / "r.json").read_text())["cells"]
    assert [each["case"] for each in cells] == ["cases/a.py::f[2]", "cases/a.py::f[3]"]
    project.edit("cases/a.py", ", golden=False", "")
    project.run().stdout.fnmatch_lines(["*A golden cannot follow a parametrized fixture*"])


def test_a_parameter_that_nothing_fills_is_named(project):
    project.write("cases/a.py", "@case(inputs=lambda tokens: torch.ones(tokens))\ndef f(x): pass")
    project.run().stdout.fnmatch_lines(["*a.py:*'tokens'*name of a fixture*"])


def test_params_take_marks_and_ids(project):
    project.write(
        "cases/a.py",
        """
        skipped = pytest.param(3, id="three", marks=pytest.mark.skip)

        @case(inputs=lambda n: torch.ones(n), params={"n": [2, skipped]}, modes=ONE, golden=False)
        def by_name(x): bump(x)

        row = pytest.param({"n": -1}, id="bad size", marks=pytest.mark.xfail(strict=True))

        @case(inputs=lambda n: torch.ones(n), params=[row], modes=ONE, golden=False)
        def by_row(x): bump(x)
        """,
    )
    names = [each.partition("-aot_eager")[0] for each in collected(project)]
    assert names == ["by_name[2", "by_name[three", "by_row[bad_size"]
    project.run().assert_outcomes(passed=1, skipped=1, xfailed=1)


def test_check_refuses_marks_that_it_cannot_apply():
    with pytest.raises(DeclarationError, match="only `case` applies"):
        check(abs, lambda n: n, params={"n": [pytest.param(1, marks=pytest.mark.skip)]})

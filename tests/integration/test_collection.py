"""What pytest collects, and what the plugin leaves alone."""

import pytest

CASE = """
@case(inputs=vector, modes=ONE, golden=False)
def simple(x):
    bump(x)
"""


def collected(project, *args):
    result = project.run("--collect-only", "-q", *args)
    return [line for line in result.outlines if "::" in line]


def test_one_item_per_mode(project):
    project.write("cases/views.py", CASE.replace("modes=ONE, ", ""))
    items = collected(project)
    assert len(items) == 16 and "cases/views.py::simple[inductor-static-v2-default]" in items
    assert len(collected(project, "-k", "inductor and v2")) == 4
    assert collected(project, "cases/views.py") == items
    assert collected(project, "cases/views.py::simple") == items
    assert collected(project, items[3]) == [items[3]]


def test_params_names_and_kinds_of_case(project):
    project.write(
        "cases/kinds.py",
        """
        @case(inputs=lambda dtype, shape: torch.ones(shape, dtype=dtype), modes=ONE,
              params={"dtype": [torch.half], "shape": [(2, 3), (4,)]})
        def typed(x): bump(x)

        again = case(inputs=vector, modes=ONE)(typed)
        layer = case(inputs=vector, modes=ONE)(torch.nn.ReLU())
        case(inputs=vector, modes=ONE)(torch.nn.Tanh)
        case(inputs=vector, modes=ONE, name="a::b[c]")(lambda x: x + 1)
        """,
    )
    project.write("cases/importer.py", "from kinds import typed, again")
    names = [
        item.partition("::")[2].replace("aot_eager-static-v2-default", "")
        for item in collected(project)
    ]
    assert names == [
        *("typed[float16-2x3-]", "typed[float16-4-]", "again[]", "layer[]", "Tanh[]", "a__b_c_[]")
    ]


def test_cases_in_test_modules_take_marks_and_fixtures(project):
    project.write(
        "tests/test_ops.py",
        """
        READY = []

        @pytest.fixture(autouse=True)
        def ready():
            READY.append(True)

        @case(inputs=lambda: torch.ones(2) * READY[-1], modes=ONE)
        def test_named_like_a_test(x):
            bump(x)

        @pytest.mark.skip(reason="above")
        @case(inputs=vector, modes=ONE)
        def above(x): ...

        @case(inputs=vector, modes=ONE)
        @pytest.mark.skip(reason="below")
        def below(x): ...

        def test_ordinary(): ...
        """,
    )
    project.run("--update-goldens").assert_outcomes(passed=2, skipped=2)
    assert list(project.goldens()) == ["tests/test_ops/test_named_like_a_test.golden"]


def test_files_may_share_op_names_file_names_and_names_of_the_standard_library(either):
    case = CASE.replace(", golden=False", "")
    for name in ("a/views", "b/views", "random", "aten", "2 odd-name"):
        either.write(f"cases/{name}.py", case)
    either.edit("cases/b/views.py", "x.add_(1)", "x.add_(2)")
    either.run("--update-goldens").assert_outcomes(passed=5)
    goldens = either.goldens()
    assert goldens["a/views/simple.golden"] == goldens["b/views/simple.golden"]
    either.run_serially("cases/b").assert_outcomes(passed=1)


def test_a_case_file_can_import_its_neighbour(project):
    project.write("cases/shared_ops.py", "torch.library.define('neighbour::once', '() -> ()')")
    project.write("cases/a_user.py", "import shared_ops\n" + CASE)
    project.run().assert_outcomes(passed=1)


def test_goldens_lie_beside_cases_wherever_pytest_starts(project, monkeypatch):
    project.write("cases/deep/ops.py", CASE.replace(", golden=False", ""))
    project.run("--update-goldens").assert_outcomes(passed=1)
    for folder in ("cases", "cases/deep"):
        monkeypatch.chdir(project.root / folder)
        project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize("path", ["cases/wrong.py", "test_wrong.py"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('@op("(Tensr x) -> ()")\ndef f(x): ...', "*wrong.py:2: The schema does not parse*"),
        ("@case(inputs=(1,))\ndef f(x): ...", "*wrong.py:2: inputs= takes a function*"),
        (
            "@case(inputs=tuple)\ndef f(): ...\n@case(inputs=tuple)\ndef f(): ...",
            "*wrong.py:4: Two cases are named 'f'; the first is on line 2*",
        ),
    ],
)
def test_a_mistake_gets_a_short_error_at_the_users_line(project, path, text, message):
    project.write(path, text, prelude="from harness import case, op\n")
    result = project.run()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([message])
    result.stdout.no_fnmatch_line("*harness/*.py*")


def test_a_syntax_error_in_a_case_file_is_not_skipped(project):
    project.write("cases/broken.py", "def (")
    project.run().assert_outcomes(errors=1)


def test_an_expectation_that_never_applies_is_warned_of(project):
    project.write("cases/idle.py", CASE.replace("golden=False", "expect=[no_copies()]"))
    project.run("--collect-only").stdout.fnmatch_lines(["*idle.py:*never checked*"])


UNTOUCHED = """
import sys

def test_untouched(pytestconfig):
    assert "torch" not in sys.modules and "harness" not in sys.modules
"""


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["-n", "2", "--update-goldens"],
        [
            "-p",
            "no:torch-op-harness",
            "-p",
            "pytest_golden.plugin",
            "-p",
            "torch_op_harness_plugin",
            "--update-goldens",
        ],
        [
            "-p",
            "torch_op_harness_plugin",
            "-p",
            "no:torch-op-harness",
            "-p",
            "pytest_golden.plugin",
            "--update-goldens",
        ],
    ],
    ids=["plain", "xdist", "pytest-golden first", "pytest-golden last"],
)
def test_a_project_without_cases_is_left_alone(project, arguments):
    project.write("test_plain.py", UNTOUCHED, prelude="")
    project.write("cases/data.py", "raise SystemExit('a harness is mentioned')", prelude="")
    project.write("goldens/theirs.golden", "not ours", prelude="")
    result = project.pytester.runpytest_subprocess(*arguments)
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= goldens =*")
    assert project.goldens() == {"theirs.golden": b"not ours"}


def test_a_project_with_a_harness_module_of_its_own(project):
    project.write("harness.py", "THEIRS = True", prelude="")
    project.write("cases/data.py", "import harness\nraise SystemExit", prelude="")
    project.write("test_it.py", "def test_it():\n    from harness import THEIRS", prelude="")
    project.pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_project_with_a_harness_folder_that_is_no_package(project):
    project.write("tests/harness/helpers.py", "THEIRS = True", prelude="")
    project.write("tests/harness/model.py", "", prelude="")
    text = "from harness.helpers import THEIRS\nfrom harness import helpers\ndef test_it(): pass"
    project.write("tests/test_it.py", text, prelude="")
    result = project.pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*harness.model is torch-op-harness's, not the one in*Rename*"])


@pytest.mark.slow
def test_cases_run_without_the_packages_that_they_do_not_use(project):
    blocked = ["expecttest", "rapidfuzz", "cloudpickle"]
    project.write("conftest.py", f"import sys\nsys.modules.update(dict.fromkeys({blocked}))", "")
    text = "import torch, harness\n@harness.case(inputs=lambda: torch.ones(2), modes={!r})\n"
    source = text.format("aot_eager-static-v2-default") + "def f(x): return x + 1"
    project.write("cases/ops.py", source, prelude="")
    project.pytester.runpytest_subprocess("--update-goldens").assert_outcomes(passed=1)
    project.edit("cases/ops.py", "x + 1", "x - 1")
    result = project.pytester.runpytest_subprocess("--update-goldens")
    result.assert_outcomes(passed=1)
    assert b"sub" in project.goldens()["ops/f.golden"]


def test_the_flag_is_shared_with_a_conftest_that_has_it(project):
    project.pytester.makeconftest(
        "def pytest_addoption(parser): parser.addoption('--update-goldens', action='store_true')"
    )
    project.write("cases/ops.py", CASE.replace(", golden=False", ""))
    project.run("--update-goldens").assert_outcomes(passed=1)
    assert list(project.goldens()) == ["ops/simple.golden"]


def test_the_flag_is_in_the_help(project):
    project.run("--help").stdout.fnmatch_lines(["*--update-goldens*record the graphs*"])


def test_a_file_that_gets_case_from_a_helper_is_collected(project):
    project.write("cases/helpers.py", "quick = case(inputs=vector, modes=ONE, golden=False)")
    text = "from helpers import quick\n@quick\ndef indirect(x): return x + 1"
    project.write("cases/indirect.py", text, prelude="")
    project.run().assert_outcomes(passed=1)


def test_helpers_of_one_name_in_two_folders_are_not_mixed_up(project):
    for folder in "ab":
        project.write(f"cases/{folder}/common.py", "", prelude="")
        project.write(f"cases/{folder}/user.py", "import common")
    project.run().stdout.fnmatch_lines(["cases/b/user.py imports 'common', which is cases/a/*"])


def test_parametrize_points_to_params(project):
    project.write("cases/ops.py", "@pytest.mark.parametrize('x', [1])" + CASE)
    project.run().stdout.fnmatch_lines(["*A case takes params=*"])

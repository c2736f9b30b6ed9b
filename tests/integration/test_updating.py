"""`--update-goldens`, from outside."""

import pytest

CASES = """
@case(inputs=vector, modes=TWO)
def first(x):
    bump(x)

@case(inputs=vector, modes=TWO)
def second(x):
    bump(x)
    return x + 1
"""
SECOND = CASES[CASES.rindex("@case") :]
FIRST_GOLDEN, SECOND_GOLDEN = "ops/first.golden", "ops/second.golden"


@pytest.fixture
def recorded(project):
    project.write("cases/ops.py", CASES)
    project.run_serially("--update-goldens").assert_outcomes(passed=4)
    return project


def test_missing_then_recorded_then_unchanged(either):
    either.write("cases/ops.py", CASES)
    result = either.run_serially()
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["*goldens/ops/first.golden is missing*--update-goldens*"])
    assert not either.goldens()

    result = either.run("--update-goldens")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["created goldens/ops/first.golden (2 modes recorded)"])
    either.run_serially().assert_outcomes(passed=4)

    stamp = (either.root / "goldens" / FIRST_GOLDEN).stat().st_mtime_ns
    either.run_serially("--update-goldens").stdout.fnmatch_lines(["0 goldens written, 2 unchanged"])
    assert (either.root / "goldens" / FIRST_GOLDEN).stat().st_mtime_ns == stamp


@pytest.mark.parametrize(
    "runs",
    [[["-n", "2"]], [["-p", "randomly", "-p", "no:cacheprovider"]], [["-k", "v2"], ["-k", "v1"]]],
    ids=["xdist", "random order", "in parts"],
)
@pytest.mark.slow
def test_any_way_of_running_writes_the_same_bytes(recorded, runs):
    expected = recorded.goldens()
    for name in expected:
        (recorded.root / "goldens" / name).unlink()
    for arguments in runs:
        assert recorded.run("--update-goldens", *arguments).ret == 0
    assert recorded.goldens() == expected


def test_a_changed_graph_is_a_diff_and_the_command_accepts_it(recorded):
    recorded.edit("cases/ops.py", "x + 1", "x * 3")
    result = recorded.run()
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*The aot graph differs from the golden goldens/ops/second.golden",
            "  -    add: f32[[]4][[]1] = aten.add.Tensor(out1, 1)",
            "  +    mul: f32[[]4][[]1] = aten.mul.Tensor(out1, 3)",
            "accept: pytest --update-goldens cases/ops.py::second",
        ]
    )
    coloured = recorded.run("--color=yes", "--junitxml=out.xml").stdout.str()
    assert "\x1b[31m  -    add" in coloured and "\x1b[32m  +    mul" in coloured
    assert "#x1B" not in (recorded.root / "out.xml").read_text()
    recorded.run("--update-goldens", "cases/ops.py::second").assert_outcomes(passed=2)
    recorded.run().assert_outcomes(passed=4)


def test_a_cell_that_did_not_run_is_not_touched(recorded):
    recorded.edit("cases/ops.py", "x + 1", "x * 3")
    recorded.run("--update-goldens", "-k", "second and v1").assert_outcomes(passed=1)
    text = recorded.goldens()[SECOND_GOLDEN]
    assert b"aten.add" in text and b"aten.mul" in text
    recorded.run().assert_outcomes(passed=3, failed=1)


def test_wrong_values_and_broken_intent_are_never_recorded(either):
    either.write(
        "cases/ops.py",
        """
        @case(inputs=vector, backend=loses_dynamic_writes, modes="v2-default")
        def wrong(x): bump(x)

        @case(inputs=vector, backend=loses_writes, modes="static-v2-default",
              known_bug=known_bug("why", kinds="mutation"))
        def known(x): bump(x)

        @case(inputs=vector, modes=ONE, expect=calls(bump, 2, modes="aot_eager"))
        def unmet(x): bump(x)
        """,
    )
    result = either.run("--update-goldens")
    result.assert_outcomes(passed=1, failed=2, xfailed=1)
    result.stdout.fnmatch_lines(["3 cells not recorded*"])
    assert list(either.goldens()) == ["ops/wrong.golden"]
    assert b"dynamic-v2" not in either.goldens()["ops/wrong.golden"]


def test_a_known_copy_still_has_its_golden_checked(project):
    project.write(
        "cases/ops.py",
        """
        @case(inputs=vector, modes=ONE, expect=no_copies(modes="aot_eager"),
              known_bug=known_bug("aot_eager always copies", kinds="expectation"))
        def copied(x): bump(x)
        """,
    )
    project.run().assert_outcomes(failed=1)
    project.run("--update-goldens").assert_outcomes(xfailed=1)
    project.run().assert_outcomes(xfailed=1)


def test_orphans_are_reported_and_only_a_full_update_removes_them(either):
    either.write("cases/ops.py", CASES)
    either.run_serially("--update-goldens")
    either.edit("cases/ops.py", SECOND, "")
    result = either.run()
    assert result.ret == 0
    result.stdout.fnmatch_lines(["orphan: goldens/ops/second.golden*"])
    result = either.run("--update-goldens")
    result.stdout.fnmatch_lines(["removed goldens/ops/second.golden*"])
    assert list(either.goldens()) == [FIRST_GOLDEN]


@pytest.mark.parametrize(
    "narrowing",
    [["-k", "first"], ["cases/ops.py"], ["--lf"], ["--collect-only"], ["-m", "not slow"]],
)
def test_a_partial_update_removes_nothing(recorded, narrowing):
    before = recorded.goldens()
    recorded.edit("cases/ops.py", SECOND, "")
    recorded.edit("cases/ops.py", "modes=TWO", "modes=ONE")
    recorded.run("--update-goldens", *narrowing).stdout.fnmatch_lines(["orphan: *"])
    assert recorded.goldens() == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import torch\n", "import torch\npytest.importorskip('no_such_library')\n"),
        ("import torch\n", "import torch, no_such_library\n"),
        (SECOND, "if False:\n    @case(inputs=vector)\n    def second(x): ...\n"),
    ],
    ids=["skipped", "broken", "conditional"],
)
def test_a_case_that_only_this_run_lacks_keeps_its_golden(recorded, old, new):
    before = recorded.goldens()
    recorded.edit("cases/ops.py", old, new)
    recorded.run("--update-goldens").stdout.no_fnmatch_line("orphan*")
    assert recorded.goldens() == before


HELPER = """
import os

def declare(name):
    case(inputs=vector, name=name, modes=TWO if "BIG" in os.environ else ONE)(lambda x: x + 1)

[declare(name) for name in ["always", *os.environ.get("BIG", "").split()]]
"""


def test_what_a_helper_declares_on_another_machine_is_kept(project, monkeypatch):
    project.write("cases/ops.py", HELPER)
    monkeypatch.setenv("BIG", "sometimes")
    project.run("--update-goldens").assert_outcomes(passed=4)
    before = project.goldens()
    monkeypatch.delenv("BIG")
    project.run("--update-goldens").stdout.fnmatch_lines(
        ["kept 1 mode of goldens/ops/always.golden*", "orphan: *: rm goldens/ops/sometimes.golden"]
    )
    assert project.goldens() == before


def test_goldens_of_a_deleted_file_go_but_other_files_stay(recorded):
    (recorded.root / "cases/ops.py").unlink()
    recorded.write("goldens/theirs.golden", "another tool's", prelude="")
    recorded.run().stdout.fnmatch_lines(["orphan: goldens/ops/first.golden*"])
    recorded.run("--update-goldens")
    assert list(recorded.goldens()) == ["theirs.golden"]
    assert not (recorded.root / "goldens/ops").exists()


def test_a_full_update_drops_modes_that_are_no_longer_declared(recorded):
    recorded.edit("cases/ops.py", "modes=TWO", "modes=ONE")
    recorded.run("--update-goldens").stdout.fnmatch_lines(
        ["updated *first.golden (1 mode dropped)"]
    )
    assert b"v1" not in recorded.goldens()[FIRST_GOLDEN]


def test_a_damaged_golden_is_named_and_not_overwritten(recorded):
    recorded.edit(f"goldens/{FIRST_GOLDEN}", "== end", "=======\n== end")
    recorded.edit(f"goldens/{SECOND_GOLDEN}", "\n", " \r\n")
    before = recorded.goldens()
    for arguments in ([], ["--update-goldens"]):
        result = recorded.run(*arguments)
        result.assert_outcomes(passed=2, failed=2)
        result.stdout.fnmatch_lines(["*goldens/ops/first.golden: it has a merge-conflict marker*"])
    assert recorded.goldens() == before


def test_a_failed_write_fails_the_run_and_keeps_the_old_file(recorded, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = recorded.goldens()
    recorded.edit("cases/ops.py", "x + 1", "x * 3")
    monkeypatch.setattr("os.fsync", full_disk)
    result = recorded.run("--update-goldens")
    assert result.ret == 1 and recorded.goldens() == before
    result.stdout.fnmatch_lines(["Cannot write the golden goldens/ops/second.golden*No space*"])


INLINE = """
@case(inputs=vector, modes=TWO, golden=Expect(""))
def first(x):
    bump(x)

@case(
    inputs=vector,
    modes=TWO,
    golden=Expect('''a placeholder'''),
)
def second(x):
    bump(x)
    return x + 1

@case(inputs=vector, modes=TWO)
def filed(x):
    bump(x)
"""


@pytest.mark.parametrize("by_variable", [False, True], ids=["flag", "EXPECTTEST_ACCEPT"])
def test_both_switches_update_both_forms(either, monkeypatch, by_variable):
    source = either.write("cases/ops.py", INLINE)
    either.run_serially().assert_outcomes(failed=6)
    with monkeypatch.context() as patch:
        if by_variable:
            patch.setenv("EXPECTTEST_ACCEPT", "1")
        either.run(*([] if by_variable else ["--update-goldens"])).assert_outcomes(passed=6)
    assert source.read_text().count("== end") == 2
    assert list(either.goldens()) == ["ops/filed.golden"]
    assert [path.name for path in source.parent.iterdir()] == ["ops.py"]
    either.run_serially().assert_outcomes(passed=6)

    either.edit("cases/ops.py", "return x + 1", "return x * 3")
    either.run_serially().assert_outcomes(passed=4, failed=2)
    either.run_serially("--update-goldens").assert_outcomes(passed=6)
    assert "aten.add" not in source.read_text()


def test_two_cases_cannot_share_an_inline_golden(project):
    project.write(
        "cases/ops.py",
        """
        SHARED = Expect("")
        one = case(inputs=vector, golden=SHARED)(lambda x: x + 1)
        two = case(inputs=vector, golden=SHARED)(lambda x: x + 2)
        """,
    )
    project.run().stdout.fnmatch_lines(
        ["*Another case already keeps its graphs in Expect at cases/ops.py:*"]
    )


def test_inline_goldens_are_found_after_expecttest_has_moved_them(project, monkeypatch):
    above = (
        "from expecttest import assert_expected_inline\n"
        'def test_a(): assert_expected_inline("1\\n2\\n3\\n", """""")\n'
    )
    source = project.write("test_ops.py", above + INLINE.replace("'''a placeholder'''", '""'))
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    assert project.run().ret == 0
    monkeypatch.delenv("EXPECTTEST_ACCEPT")
    project.run().assert_outcomes(passed=7)
    assert source.read_text().index("aten.add") > source.read_text().index("def first(x):")


def test_a_module_that_was_not_collected_keeps_its_goldens(recorded):
    recorded.write("tests/helpers.py", "quick = case(inputs=vector, modes=ONE)")
    text = "from helpers import quick\n@quick\ndef indirect(x): return x + 1"
    recorded.write("tests/test_indirect.py", text, prelude="")
    recorded.run("--update-goldens").assert_outcomes(passed=5)
    before = recorded.goldens()
    recorded.run("--update-goldens", "cases").stdout.no_fnmatch_line("orphan*")
    assert recorded.goldens() == before


def test_cases_with_computed_names_under_a_condition_keep_their_goldens(project, monkeypatch):
    project.write(
        "cases/ops.py",
        """
        import os
        for n in range(int(os.environ["GPUS"])):
            case(inputs=vector, modes=ONE, name=f"tp-{n}")(lambda x: x + 1)
        """,
    )
    monkeypatch.setenv("GPUS", "2")
    project.run("--update-goldens").assert_outcomes(passed=2)
    monkeypatch.setenv("GPUS", "1")
    project.run("--update-goldens").stdout.fnmatch_lines(["orphan: *tp-1.golden, unless*"])
    assert len(project.goldens()) == 2


def test_a_globals_name_does_not_depend_on_how_its_file_was_imported(project):
    text = """
        TABLE = torch.ones(4)

        @case(inputs=vector, modes=ONE)
        @torch.no_grad()
        def lookup(x): return x + TABLE
        """
    for folder in "ab":
        project.write(f"cases/{folder}/rope.py", text)
    project.run("--update-goldens").assert_outcomes(passed=2)
    first, second = project.goldens().values()
    assert first == second and b"(x: f32[4][1], rope_TABLE: f32[4][1])" in first

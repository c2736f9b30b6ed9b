"""Dying kernels, interrupted updates, and runs that are spread over processes and machines."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.model import limits

CASES = """
for name in ("a", "b", "c", "d"):
    case(inputs=vector, modes=TWO, name=name)(lambda x: x + 1)

@case(inputs=vector, modes=TWO, golden=Expect(""))
def inline(x): return x + 1
"""
DYING = """
import ctypes, os

@op("(Tensor(a!) x, str how) -> ()")
def dies(x, how):
    {"segfault": lambda: ctypes.string_at(0), "abort": os.abort,
     "stuck": lambda: ctypes.PyDLL(None).system(b"sleep 30 >/dev/null 2>&1"),
    }[how]()

@pytest.mark.timeout(3, func_only=True)
@case(inputs=lambda how: (*vector(), how), params={"how": HOW}, modes=ONE)
def faulty(x, how): dies(x, how)

@case(inputs=vector, modes=ONE)
def sound(x): bump(x)
"""


@pytest.mark.slow
def test_a_kernel_that_dies_or_is_stuck_in_c_fails_its_cell_and_the_rest_run(project):
    project.write("cases/ops.py", 'HOW = ["segfault", "abort", "stuck"]' + DYING)
    result = project.run("-n", "1", "--update-goldens")
    result.assert_outcomes(failed=3, passed=1)
    for how in ("segfault", "abort", "stuck"):
        result.stdout.fnmatch_lines([f"*crashed while running 'cases/ops.py::faulty[[]{how}-*"])
    assert list(project.goldens()) == ["ops/sound.golden"]


def test_more_cells_may_die_than_xdist_would_allow(project):
    # A stand-in for a cell, since each new worker would spend seconds on importing torch.
    project.write(
        "test_cells.py",
        """
        import os, pytest
        from harness.plugin.stash import RECORD
        from harness.results.record import Record

        @pytest.fixture(autouse=True)
        def cell(request):
            request.node.stash[RECORD] = Record(request.node.name, "inductor-static-v2-default")

        @pytest.mark.parametrize("n", range(7))
        def test_cell(n):
            n == 6 or os._exit(1)
        """,
        prelude="",
    )
    project.write("goldens/any.golden", "# torch-op-harness golden", prelude="")
    project.run("-n", "1").assert_outcomes(failed=6, passed=1)


def test_without_xdist_a_dying_process_names_its_cell(project):
    project.write("cases/ops.py", 'HOW = ["segfault"]' + DYING)
    result = project.pytester.runpytest_subprocess()
    assert result.ret == -signal.SIGSEGV
    result.stderr.fnmatch_lines(["*ops.py*in faulty[[]segfault-aot_eager-static-v2-default]"])


def test_a_hang_in_python_fails_its_cell_in_any_run(project):
    project.write(
        "cases/ops.py",
        """
        import time

        @pytest.mark.timeout(1)
        @case(inputs=lambda: time.sleep(60), modes=ONE)
        def hangs(x): ...

        @case(inputs=vector, modes=ONE, golden=False)
        def sound(x): bump(x)
        """,
    )
    project.write(
        "conftest.py",
        "def pytest_runtest_call(item): print('limit', item.get_closest_marker('timeout').args)",
        prelude="",
    )
    result = project.run("-s")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*limit (600,)", "FAILED cases/ops.py::hangs*Timeout*"])


@pytest.fixture
def outdated(project):
    """A project whose goldens an update would rewrite."""
    project.write("cases/ops.py", CASES)
    project.run("--update-goldens").assert_outcomes(passed=10)
    project.edit("cases/ops.py", "x + 1", "x * 3")
    return project


@pytest.mark.parametrize(
    ("call", "error", "status", "message"),
    [
        ("os.fsync", KeyboardInterrupt(), 2, "Interrupted, with 3 goldens still to update*"),
        ("os.fsync", OSError(errno.ENOSPC, "No space"), 1, "Cannot write*b.golden: No space."),
        ("pathlib.Path.replace", OSError(errno.EROFS, "Read-only"), 1, "Cannot write*: Read-only."),
    ],
    ids=["Ctrl-C", "full disk", "read-only"],
)
def test_a_fault_in_an_update_leaves_each_file_old_or_new(
    outdated, monkeypatch, call, error, status, message
):
    def fails_after_two(*arguments):
        if len(calls := fails_after_two.__dict__.setdefault("calls", [])) == 2:
            raise error
        calls.append(arguments)
        return original(*arguments)

    before, original = outdated.goldens(), os.fsync if call == "os.fsync" else Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(call, fails_after_two)
        result = outdated.pytester.runpytest_inprocess("--update-goldens", no_reraise_ctrlc=True)
    assert result.ret == status
    result.stdout.fnmatch_lines([message, "4 graphs changed, and accepted."])
    after = outdated.goldens()
    assert b"aten.mul" in after.pop("ops/a.golden") and before.pop("ops/a.golden")
    assert after == before


def test_ctrl_c_during_the_run_records_what_ran_and_removes_nothing(outdated):
    outdated.edit("cases/ops.py", '"b", "c", "d"', '"b", "c"')
    stop = "def pytest_runtest_setup(item):\n    if item.name[0] == 'b': raise KeyboardInterrupt"
    outdated.write("conftest.py", stop, prelude="")
    result = outdated.pytester.runpytest_inprocess("--update-goldens", no_reraise_ctrlc=True)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert [b"aten.mul" in text for _, text in sorted(outdated.goldens().items())] == [1, 0, 0, 0]


def everything(root):
    files = [*root.glob("cases/*.py"), *root.glob("goldens/**/*.golden")]
    return {file.relative_to(root): file.read_bytes() for file in files}


def test_shards_update_different_files_and_together_all(outdated):
    start, changed, passed = everything(outdated.root), {}, 0
    for shard in ("1/3", "2/3", "3/3"):
        result = outdated.run("--update-goldens", f"--harness-shard={shard}")
        passed += result.parseoutcomes().get("passed", 0)
        for path, data in everything(outdated.root).items():
            if data != start[path]:
                assert changed.setdefault(path, data) is data
                (outdated.root / path).write_bytes(start[path])
        assert result.ret == 0
    outdated.run("--update-goldens")
    assert passed == 10 and changed == everything(outdated.root)
    assert outdated.run("--harness-shard=4/3").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("is_sent", [False, True], ids=["own checkout", "rsync"])
@pytest.mark.slow
def test_an_update_through_a_socket_gateway_in_another_folder(outdated, tmp_path, is_sent):
    outdated.write("test_more.py", "f = case(inputs=vector, modes=ONE)(lambda x: -x)")
    start = everything(outdated.root)
    remote = tmp_path if is_sent else shutil.copytree(outdated.root, tmp_path / "remote")
    server = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]
    with subprocess.Popen(server, cwd=remote, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = next(
                found[1] for line in process.stdout if (found := re.search(r", (\d+)\)", line))
            )
            options = ["--tx", f"socket=127.0.0.1:{port}//chdir={remote}"]
            options += ["--rsyncdir=."] * is_sent
            result = outdated.run("--update-goldens", "--dist=load", *options)
        finally:
            process.kill()
    result.assert_outcomes(passed=11)
    through_gateway = everything(outdated.root)
    assert everything(remote / outdated.root.name if is_sent else remote) == start
    shutil.rmtree(outdated.root / "goldens/test_more")
    for path, data in start.items():
        (outdated.root / path).write_bytes(data)
    outdated.run("--update-goldens")
    assert everything(outdated.root) == through_gateway != start


NAMES = [
    "a/b",
    "../../up",
    "..",
    ".",
    "a b",
    "a.b",
    "Ab",
    "aB",
    "ab",
    "模型",
    "модель",
    "nul",
    "x" * 300,
]


def test_odd_names_of_cases_and_params_stay_apart_and_inside(project):
    project.write(
        "cases/ops.py",
        f"""
        for name in {NAMES!r}:
            case(inputs=vector, modes=ONE, name=name)(lambda x: -x)
        p = case(inputs=lambda p: vector(), modes=ONE, params={{"p": {NAMES!r}}})(lambda x: -x)
        """,
    )
    project.run("--update-goldens").assert_outcomes(passed=2 * len(NAMES))
    files = list(project.root.parent.glob(f"{project.root.name}/**/*.golden"))
    assert {file.parent for file in files} == {project.root / "goldens/ops"}
    assert len({file.name.casefold() for file in files}) == 2 * len(NAMES)


def test_a_golden_past_the_limit_is_neither_read_nor_written(outdated, monkeypatch):
    before = outdated.goldens()
    monkeypatch.setattr(limits, "GOLDEN_BYTES", 50)
    outdated.run("-k", "not inline").stdout.fnmatch_lines(
        ["*a.golden: it is larger than the limit*"]
    )
    (outdated.root / "goldens/ops/a.golden").unlink()
    result = outdated.run("--update-goldens", "cases/ops.py::a")
    result.stdout.fnmatch_lines(["*a.golden: it would be larger than the limit*"])
    assert result.ret == 1 and len(outdated.goldens()) == len(before) - 1

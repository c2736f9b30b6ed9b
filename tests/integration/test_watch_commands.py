"""`harness watch` and `--harness-watch`, around programs that know nothing of the harness."""

import json
import os
import signal
import subprocess
import sys

import pytest

PLAIN = """\
import os, sys
import torch

def wrong(graph, examples):
    return lambda *args: [each + 1 for each in graph(*args)]

def double(x):
    return x * 2

def run(backend="eager"):
    return torch.compile(double, backend=backend)(torch.ones(2)).tolist()
"""


def watch(project, *arguments, **variables):
    command = [sys.executable, "-m", "harness", "watch", "--no-blame", *arguments]
    environment = os.environ | variables
    return subprocess.run(
        command, cwd=project.root, env=environment, capture_output=True, text=True
    )


def report(project):
    return json.loads((project.root / "r.json").read_text())


def test_a_finding_in_a_child_turns_0_into_1_and_is_in_every_report(project):
    source = """
        if (child := os.fork()) == 0:
            run(wrong)
            os._exit(0)
        os.waitpid(child, 0)
        print(run(), sys.argv[1:], __name__)
    """
    project.write("my script.py", source, PLAIN + "import torch._dynamo\n")
    reports = [f"--report=r.{each}" for each in ("json", "md", "html")]
    done = watch(project, *reports, "my script.py", "--report", "-m")
    assert (done.returncode, done.stdout) == (1, "[2.0, 2.0] ['--report', '-m'] __main__\n")
    assert "In double (my script.py:7), call 1" in done.stderr
    assert sorted(each["outcome"] for each in report(project)["cells"]) == ["output", "passed"]
    assert report(project)["watch"]["calls_checked"] == 2
    for each in ("r.md", "r.html"):
        assert "2 graphs: 2 checked" in (project.root / each).read_text()


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 1), ("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", -signal.SIGKILL)],
)
def test_the_status_is_the_programs_and_the_report_is_written_however_it_ends(
    project, ending, status
):
    project.write("main.py", ending, "import os, sys\n")
    done = watch(project, "--report", "r.json", "-m", "main")
    assert done.returncode == report(project)["exit_status"] == status
    assert "Nothing was compiled" in done.stderr


def test_the_program_has_its_own_path_sitecustomize_and_harness_module(project):
    project.write("site/sitecustomize.py", "print('mine')", "")
    project.write("app/harness.py", "NAME = 'my harness'", "")
    project.write(
        "app/main.py",
        "print(harness.NAME, sys.path[1:2], 'torch' in sys.modules)",
        "import harness, sys\n",
    )
    done = watch(project, "app/main.py", PYTHONPATH=str(project.root / "site"))
    assert done.stdout.splitlines()[1:] == [
        "mine",
        f"my harness {[str(project.root / 'site')]} False",
    ]


def test_a_signal_is_passed_on(project):
    source = "signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    project.write("main.py", source, "import signal, sys, time\n")
    command = [sys.executable, "-m", "harness", "watch", "main.py"]
    with subprocess.Popen(command, cwd=project.root, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["gone.py"], "there is no script or command 'gone.py'"),
        (["--calls=few", "x.py"], "neither a whole number nor 'all'"),
        (["--report=r.txt", "-m", "x"], "takes a .html, .json or .md file"),
    ],
)
def test_bad_arguments_are_named(project, arguments, message):
    done = watch(project, *arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_ranks_under_torchrun_meet_in_one_report_and_no_collective_runs_twice(project):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.ones(2)
        torch.compile(lambda x: dist.all_reduce(x), backend="aot_eager")(x)
        assert x.tolist() == [2, 2]
        run(wrong if dist.get_rank() else "eager")
        dist.destroy_process_group()
    """
    project.write("main.py", source, PLAIN)
    torchrun = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = watch(project, "-m", *torchrun, "main.py", GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 1 and "rank 1\n" in done.stderr, done.stderr
    assert "4 graphs: 2 checked" in done.stderr and "other ranks would not repeat" in done.stderr


@pytest.mark.slow
def test_a_script_has_a_golden(project):
    project.write("main.py", "run('aot_eager')", PLAIN)
    assert watch(project, "--update-goldens", "main.py").returncode == 0
    assert list(project.goldens()) == ["@watch/main.golden"]
    assert watch(project, "--goldens", "main.py").returncode == 0
    project.edit("main.py", "x * 2", "x.clone() * 2")
    done = watch(project, "--goldens", "main.py")
    assert done.returncode == 1 and "new copy" in done.stderr


def test_under_pytest_a_finding_fails_the_run_and_names_its_test(either):
    source = """
        def test_sound(): assert run() == [2, 2]
        def test_wrong(): assert run(wrong) == [3, 3]
    """
    either.write("test_it.py", source, PLAIN)
    result = either.run("--harness-watch", "--harness-report=r.json")
    result.assert_outcomes(passed=2)
    assert result.ret == report(either)["exit_status"] == 1
    result.stdout.fnmatch_lines(
        ["*In double*", "seen in test_it.py::test_wrong", "1 finding.", "*the watch fails the run."]
    )
    assert either.run("--harness-watch", "-k", "sound").ret == 0


def test_the_cells_of_cases_are_not_watched(project):
    source = """
        def test_it():
            assert not check(lambda x: bump(x), vector, backend=loses_writes, modes="static-v2")
            torch.compile(torch.sin, backend="eager")(torch.ones(2))
    """
    project.write("test_it.py", source)
    result = project.run("--harness-watch")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["1 graph: 1 checked*"])


def test_each_test_has_a_golden_that_an_update_of_cases_keeps(either):
    source = """
        def test_one(): run("aot_eager")
        def test_same(): run("aot_eager")
        def test_none(): pass
    """
    either.write("test_it.py", source, PLAIN)
    missing = either.run("--harness-watch-goldens")
    assert missing.ret == 1 and "no golden is recorded" in missing.stdout.str()
    assert either.run("--harness-watch-goldens", "--update-goldens").ret == 0
    recorded = either.goldens()
    assert sorted(recorded) == [f"@watch/test_it/test_{x}.golden" for x in ("one", "same")]
    assert b"def double(x: f32[2][1]):" in recorded["@watch/test_it/test_same.golden"]
    assert either.run("--harness-watch-goldens", "-k", "same").ret == 0
    assert either.run("--update-goldens").ret == 0 and either.goldens() == recorded
    either.edit("test_it.py", "x * 2", "x.clone() * 2")
    changed = either.run("--harness-watch-goldens", "--harness-report=r.json")
    assert changed.ret == 1 and len(report(either)["groups"]) == 1
    changed.stdout.fnmatch_lines(["*new copy*2 graphs*", "*test_it.py:8*"])
    either.edit("test_it.py", 'one(): run("aot_eager")', "one(): pass")
    assert "Nothing is compiled any more" in either.run("--harness-watch-goldens").stdout.str()

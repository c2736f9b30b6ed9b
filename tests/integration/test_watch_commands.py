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


def test_a_worker_that_is_forked_after_the_warm_up_checks_its_own_calls(project):
    source = """
        [run() for _ in range(4)]
        if not os.fork():
            run()
            os._exit(0)
        os.wait()
    """
    project.write("main.py", source, PLAIN)
    done = watch(project, "--require=double", "main.py")
    assert done.returncode == 0 and "2 graphs: 2 checked" in done.stderr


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


TENSOR_PARALLEL = """
    import torch.distributed as dist
    import torch.distributed._functional_collectives as functional
    from torch.distributed.tensor import parallel
    from torch.utils.checkpoint import checkpoint

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rank, group, x = dist.get_rank(), dist.group.WORLD, torch.randn(4, 8)
    mlp = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(mlp, dist.init_device_mesh("cpu", (2,)), plan)

    @torch.library.custom_op("engine::all_reduce", mutates_args=())
    def own_all_reduce(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := x.clone())
        return total

    own_all_reduce.register_fake(torch.empty_like)

    def sound(x):
        return checkpoint(mlp, x, use_reentrant=False).square()

    def gathered(x):
        return own_all_reduce(functional.all_gather_tensor(x.sin() * rank, 0, group) + 1)

    def on_one_rank(x):
        dist.all_reduce(x := x.sin())
        return x

    def lost(x):
        return functional.all_reduce(x, "sum", group) + 1

    def shifts(graph, examples):
        return lambda x: graph(x + rank)

    torch.compile(sound, backend="aot_eager")(x).sum().backward()
    torch.compile(gathered)(x)
    torch.compile(on_one_rank, backend=shifts)(x)
    torch.compile(lost, backend=lambda *_: lambda x: [x + 1])(x)
    print(f"issued {group._get_sequence_number_for_group()}\\n", end="")
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_graphs_with_collectives_are_checked_and_no_rank_issues_one_more(project):
    project.write("main.py", TENSOR_PARALLEL, PLAIN)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node=2", "main.py"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    plain = subprocess.run(
        [sys.executable, *torchrun],
        cwd=project.root,
        env=os.environ | loopback,
        capture_output=True,
    )
    done = watch(project, "--report=r.json", *torchrun, **loopback)
    assert done.stdout == plain.stdout.decode() and done.stdout.count("issued") == 2, done.stderr
    assert "8 graphs: 8 checked, 0 not. 8 calls: 8 checked (2 with gradients)" in done.stderr
    failed = [each["case"] for each in report(project)["cells"] if each["failures"]]
    assert sorted((x.split()[0], x.rpartition("rank ")[2][0]) for x in failed) == [
        ("lost", "0"),
        ("lost", "1"),
        ("on_one_rank", "1"),
    ]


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

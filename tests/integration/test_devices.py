"""What only a GPU would use, tested without one."""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from planting import bumped, check, check_planted, vector

from harness import DeclarationError
from harness._torch import precision
from harness.api.options import parse_options
from harness.checks.cell_run import run_cell
from harness.graphs.compilation import Compilation
from harness.model.modes import Mode
from harness.runners.runner import InputSummary
from harness.system import gpus

MODE = Mode.parse("inductor-static-v2-default")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(*free, status=0):
        rows = "".join(f"{index}, GPU-{index}abc, {each}\n" for index, each in enumerate(free))
        script = tmp_path / "nvidia-smi"
        script.write_text(
            f"#!{sys.executable}\nprint({rows!r}, end='')\nraise SystemExit({status})\n"
        )
        script.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.mark.parametrize(
    ("visible", "free"),
    [
        (None, [9000, 100, None]),
        ("1,0", [100, 9000]),
        ("GPU-1a", [100]),
        ("0,7,1", [9000]),
        ("MIG-x", [None]),
    ],
)
def test_the_visible_gpus(nvidia_smi, monkeypatch, visible, free):
    nvidia_smi(9000, 100, "[N/A]")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.free_memory() == free


def test_workers_spread_over_the_gpus_that_have_room():
    room, taken = gpus.places([2500, 100, 7000], 2048), []
    for _ in range(sum(room)):
        taken.append(gpus.next_gpu(room, taken))
    assert taken == [2, 0, 2, 2]


def test_refusals(nvidia_smi, project, monkeypatch):
    project.write("cases/ops.py", "mine = case(inputs=vector)(lambda x: x + 1)")
    nvidia_smi(status=9)
    project.run("--harness-device=cuda").stderr.fnmatch_lines(["*needs an NVIDIA GPU, but*"])
    nvidia_smi(9000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    project.run("--harness-device=cuda").stderr.fnmatch_lines(["*cuda cannot run: torch *"])
    with pytest.raises(DeclarationError, match="device='cuda' cannot be used"):
        check(bumped, vector, device="cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.run("--harness-device=cuda").stderr.fnmatch_lines(["*hides them all*"])


def test_nox_refuses_before_it_installs_and_passes_arguments_on(nvidia_smi, monkeypatch):
    def session(*given, **options):
        return given[0] if given and callable(given[0]) else session

    monkeypatch.setitem(
        sys.modules,
        "nox",
        SimpleNamespace(
            session=session, parametrize=session, options=SimpleNamespace(), Session=None
        ),
    )
    cuda = runpy.run_path(str(Path(__file__).parents[2] / "noxfile.py"))["cuda"]

    def commands(*posargs):
        done = []
        record = {name: lambda *args, **_: done.append(args) for name in ("install", "run")}
        cuda(SimpleNamespace(posargs=posargs, error=sys.exit, **record))
        return done

    nvidia_smi(status=9)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        commands()
    nvidia_smi(9000)
    assert commands()[0][0].startswith("torch===")
    confirmation, run = commands("--installed", "-x")
    assert confirmation[-1] == "torch>=2.8"
    assert "--harness-device=cuda" in run and run[-1] == "-x" and "--installed" not in run


PRETEND = """
import contextlib, os
from harness._torch import devices

devices.why_unavailable = lambda device: ""
devices.select_gpu = lambda index: os.environ.update(GPU=str(index))
devices.is_poisoned = lambda: "POISONED" in os.environ
"""
WITHOUT_TORCH = """
import os, types
import harness._torch

harness._torch.devices = types.SimpleNamespace(
    why_unavailable=lambda device: "",
    select_gpu=lambda index: os.environ.update(GPU=str(index)),
    gpu_from_torchrun=lambda: None,
    is_poisoned=lambda: "POISONED" in os.environ,
)
"""
TESTS = """
import os, pathlib, pytest

@pytest.mark.parametrize("number", range(6))
def test_launch(number):
    assert "POISONED" not in os.environ
    pathlib.Path("gpu" + os.environ["GPU"]).touch()
    if number == 1:
        os.environ["POISONED"] = "1"
"""


@pytest.mark.slow
def test_a_poisoned_context_fails_one_test_and_its_worker_is_replaced(
    nvidia_smi, project, monkeypatch
):
    nvidia_smi(2100, 50, 2100)
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "8")
    project.write("conftest.py", PRETEND, prelude="")
    project.write("test_gpu.py", TESTS, prelude="")
    result = project.pytester.runpytest_subprocess("--harness-device=cuda", "-n", "auto")
    result.assert_outcomes(passed=5, failed=1)
    result.stdout.fnmatch_lines(["2 workers*", "FAILED*test_launch[[]1[]]*"])
    assert sorted(path.name for path in project.root.glob("gpu?")) == ["gpu0", "gpu2"]

    serial = project.pytester.runpytest_subprocess("--harness-device=cuda")
    serial.assert_outcomes(passed=1, failed=1, skipped=4)


@pytest.mark.parametrize("dist", ["loadfile", "loadscope", "loadgroup", "worksteal", "each"])
def test_a_worker_is_replaced_under_every_dist(nvidia_smi, project, dist):
    nvidia_smi(9000)
    # With no torch, a worker starts in a fraction of the time.
    project.write("conftest.py", WITHOUT_TORCH, prelude="")
    dying = "\ndef test_dies():\n    os._exit(1)\n\ndef test_after():\n    pass\n"
    project.write("test_gpu.py", TESTS + dying, prelude="")
    options = ["--harness-device=cuda", "--tx=popen", f"--dist={dist}"]
    project.pytester.runpytest_subprocess(*options, timeout=120).assert_outcomes(passed=6, failed=2)


def test_a_replay_of_a_cuda_graph_is_counted(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)

    def replaying(graph, examples):
        return lambda x: (torch.cuda.CUDAGraph.replay(None), graph(x))[1]

    (spec,) = parse_options(vector, {"backend": replaying, "modes": "static-v2-default"}, extra=())
    (cell,) = spec.cells(bumped, "bumped").values()
    assert [each.cuda_graph_replays for each in run_cell(cell).compilations] == [2]


def test_precision_flags_stay_inside_a_cell():
    def lower(args, outs):
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def flags():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        reduces = matmul.allow_bf16_reduced_precision_reduction
        return (
            torch.get_float32_matmul_precision(),
            matmul.allow_tf32,
            cudnn.allow_tf32,
            cudnn.benchmark,
            reduces,
        )

    before = flags(), precision.read_settings()
    assert check_planted(bumped, lower).ok
    assert (flags(), precision.read_settings()) == before


@pytest.mark.parametrize(("given", "pads"), [({}, False), ({"force_shape_pad": True}, True)])
def test_no_pass_decides_by_timing_and_workers_share_the_cores(monkeypatch, given, pads):
    seen = []

    def noting(graph, examples):
        seen.append((torch._inductor.config.shape_padding, torch._inductor.config.compile_threads))
        return graph

    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "8")
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    with torch._inductor.config.patch(compile_threads=32):
        check(bumped, vector, backend=noting, modes="static-v2-default", inductor_config=given)
    assert seen == [(pads, 4)]


def test_a_case_for_one_device_and_a_run_that_skips_everything(nvidia_smi, project):
    nvidia_smi(9000)
    project.write("conftest.py", PRETEND, prelude="")
    project.write(
        "cases/ops.py", 'mine = case(inputs=vector, modes=ONE, device="cpu")(lambda x: x + 1)'
    )
    result = project.pytester.runpytest_subprocess("--harness-device=cuda")
    result.assert_outcomes(skipped=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["Nothing ran on the GPU*"])


def test_cuda_graphs_reach_replay_and_must_not_be_skipped():
    (spec,) = parse_options(vector, {"cuda_graphs": True, "device": "cuda"}, extra=())
    cells = spec.cells(bumped, "bumped")
    settings = cells[MODE].settings(InputSummary())
    assert (
        len(cells[MODE].scenario.calls) == 4 and settings.configs["inductor"]["triton.cudagraphs"]
    )
    assert len(cells[MODE._replace(runner="aot_eager")].scenario.calls) == 2
    empty = "class G(torch.nn.Module):\n    def forward(self):\n        return ()"
    compilation = Compilation({stage: [empty] for stage in ("dynamo", "aot", "post_grad")})
    (finding,) = cells[MODE].runner.confirm([compilation], settings)
    assert "no CUDA graph was recorded" in str(finding)
    compilation.cuda_graph_replays = 3
    assert not list(cells[MODE].runner.confirm([compilation], settings))
    compilation.counters["cudagraph_skips"] += 1
    (finding,) = cells[MODE].runner.confirm([compilation], settings)
    assert "did not take effect" in str(finding)

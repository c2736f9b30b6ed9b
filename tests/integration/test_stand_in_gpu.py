"""`--harness-device cuda` from end to end, on a stand-in for a GPU and with no fork."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
ON_GPU = ["-p", "stand_in_gpu", "--harness-device=cuda"]
pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="It needs a CPU build of torch.")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    folders = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))


@pytest.mark.slow
def test_a_sample_of_the_bundled_cases_and_a_short_fuzz():
    sample = "static and v2 and default and (not known_bugs or index_add) or fuzzed"
    options = ["-q", "-p", "no:cacheprovider", "--ignore=cases/triton_kernels", "-k", sample]
    command = [sys.executable, "-m", "pytest", "cases", *ON_GPU, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "cells ran on cuda (stand-in)" in done.stdout, done.stdout


LIBRARY = """
import pytest, stand_in_gpu, torch
from harness import check

@torch.library.custom_op("mylib::scale_", mutates_args=["x"])
def scale_(x: torch.Tensor, by: torch.Tensor) -> None:
    if not by.is_contiguous():
        stand_in_gpu.poison()
    x.mul_(by)

@torch.library.custom_op("mylib::twice", mutates_args=[])
def twice(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() * 2

twice.register_fake(lambda x: x.new_empty(x.shape))

def test_both():
    x = torch.ones(3, device="cuda")
    scale_(x, twice(x))
"""


@pytest.mark.slow
def test_a_sticky_error_costs_an_audit_one_variant(project):
    project.write("test_library.py", LIBRARY, prelude="")
    left_out = "harness_audit_unsupported=mylib::* sizes ranks offset pieces"
    result = project.pytester.runpytest_subprocess(*ON_GPU, "--harness-audit=mylib", "-o", left_out)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        [
            "*scale_ takes its process down: it was left unable to use the GPU (CUDA error*",
            "  seen with: strided `by`",
            "mylib::scale_ *FAILED",
            "mylib::twice *ok",
        ]
    )


MISTAKES = """
import stand_in_gpu

ONE_MODE = dict(inputs=vector, modes=ONE, golden=False)

@case(**ONE_MODE)
def forgets_the_device(x):
    return x + torch.ones(4)

@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty(x.shape))
def fake_on_the_cpu(x):
    return x + 1

@case(**ONE_MODE)
def forgets_it_in_the_fake(x):
    return fake_on_the_cpu(x)

MARK = dict(reason="planted", kinds="mutation", modes="static-v2-default")
OPTIONS = dict(inputs=vector, modes="static-v2-default", golden=False)

def marked(backend, **more):
    mark = known_bug(**MARK, **more)
    return case(backend=backend, known_bug=mark, **OPTIONS)(lambda x: bump(x))

marked_here = marked(loses_writes, device="cuda")
marked_elsewhere = marked("eager", device="cpu")
not_measured = marked("eager", strict=False)

@case(backend="inductor", cuda_graphs=True, expect=no_copies(), **OPTIONS)
def records_nothing(x):
    bump(x)

wrong = case(backend=loses_writes, **OPTIONS)(lambda x: bump(x))

def faults(graph, examples):
    return lambda *args: (graph(*args), stand_in_gpu.poison())[0]

last = case(backend=faults, **OPTIONS)(lambda x: x + 1)
never = case(**ONE_MODE)(lambda x: x + 1)
"""


@pytest.mark.slow
def test_what_a_gpu_run_says_of_mistakes(project, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:pytest-golden")
    project.write("cases/mistakes.py", MISTAKES)
    result = project.pytester.runpytest_subprocess(*ON_GPU, "--harness-repro=scripts")
    result.assert_outcomes(passed=2, xfailed=1, failed=5, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "*remedy: It runs with the GPU as the default device*device=x.device*",
            "*with device cuda:0, but its fake kernel says cpu",
            "*cuda_graphs did not take effect: no CUDA graph was recorded",
            "It first goes wrong in your backend, loses_writes",
            "No stage is blamed, since a CUDA fault*",
        ]
    )
    result.stdout.no_fnmatch_line("*no_copies():*")
    (script,) = (project.root / "scripts").rglob("wrong*.py")
    assert "cuda" in script.read_text() and "set_default_device" not in script.read_text()

"""What the machine or torch keeps from being tested is no fault of the compiler, and no pass."""

import re

import pytest
import torch
import torch.utils.cpp_extension
from planting import check, vector

from harness._torch import devices
from harness._torch.compiler import capture
from harness.cli.main import main


def test_a_missing_cuda_toolkit_is_no_crash_of_the_compiler(monkeypatch):
    def package(*args, **kwargs):
        torch.utils.cpp_extension._join_cuda_home("include")

    monkeypatch.setattr(torch.utils.cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", package)
    (failure,) = check(lambda x: x + 1, vector, modes="aoti-static").failures
    assert failure.findings[0].at_fault == "setup" and "No CUDA toolkit" in failure.message


@pytest.mark.parametrize("can_see", [True, False])
def test_no_graph_break_counts_only_if_one_would_be_seen(monkeypatch, request, can_see):
    capture.can_see_graph_breaks.cache_clear()
    request.addfinalizer(capture.can_see_graph_breaks.cache_clear)
    if not can_see:
        monkeypatch.setattr(capture, "_BREAK", re.compile("other words"))
    report = check(
        lambda x: x + 1, vector, modes="aot_eager-static-v2-default", graph_breaks=(0, 1)
    )
    assert report.ok == can_see and ("cannot be seen" in str(report)) != can_see


def test_under_torchrun_each_rank_has_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert devices.gpu_from_torchrun() is None
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    assert devices.gpu_from_torchrun() == 3


def test_a_goldens_name_that_names_no_file_is_refused_before_the_program_runs(capsys):
    with pytest.raises(SystemExit):
        main(["watch", "--update-goldens", "--name", "/", "-m", "no_such_module"])
    assert "--name: '/' has nothing in it" in capsys.readouterr().err

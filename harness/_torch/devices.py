"""The device that a case runs on."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import torch


def why_unavailable(device: str) -> str:
    if device == "cpu" or torch.cuda.is_available():
        return ""
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} is a build without CUDA"
    return f"torch {torch.__version__} finds no GPU"


def select_gpu(index: int) -> None:
    torch.cuda.set_device(index)


def gpu_from_torchrun() -> int | None:
    """The GPU that goes with torchrun's LOCAL_RANK, if that has started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()


def name_of(device: str) -> str:
    return device if device == "cpu" else f"{device} ({torch.cuda.get_device_name()})"


def current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def can_fork() -> bool:
    """Whether a copy of this process works. A GPU's context and autograd's threads for it don't."""
    if sys.platform != "linux" or torch.accelerator.is_available():
        return False
    _start_autograd()
    names = []
    for file in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has just ended.
            names.append(file.read_bytes())
    return not any(name.startswith(b"pt_autograd") for name in names)


def _start_autograd() -> None:
    """autograd starts a thread for each device at its first backward pass, and never again.

    In a CUDA build with no GPU, torch's first compile makes up eight devices.
    """
    with torch.inference_mode(False), torch.enable_grad():
        torch.autograd.backward(torch.ones((), requires_grad=True, device="cpu").sum())


def as_default(device: str) -> AbstractContextManager[object]:
    """For a factory. Around a compiled call it would change Dynamo's graph: it is a torch mode."""
    return nullcontext() if device == "cpu" else torch.device(device)


@contextmanager
def waiting_for(device: str) -> Iterator[None]:
    """Waits for the device at the end, so that its errors are raised in here."""
    yield
    if device != "cpu":
        synchronize()


def synchronize() -> None:
    torch.cuda.synchronize()


def sticky_error() -> str:
    """The error with which every CUDA call now fails, as after an illegal access, if any."""
    try:
        if torch.cuda.is_initialized():
            synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


def is_poisoned() -> bool:
    return bool(sticky_error())

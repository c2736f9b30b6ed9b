"""The device that a case runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def why_unavailable(device: str) -> str:
    if device == "cpu" or torch.cuda.is_available():
        return ""
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} is a build without CUDA"
    return f"torch {torch.__version__} finds no GPU"


def select_gpu(index: int) -> None:
    torch.cuda.set_device(index)


def name_of(device: str) -> str:
    return device if device == "cpu" else f"{device} ({torch.cuda.get_device_name()})"


@contextmanager
def running_on(device: str) -> Iterator[None]:
    """Makes it the default device, and waits for it, so that its errors are raised in here."""
    if device == "cpu":
        yield
        return
    with torch.device(device):
        yield
    synchronize()


def synchronize() -> None:
    torch.cuda.synchronize()


def is_poisoned() -> bool:
    """Whether every CUDA call now fails, as after an illegal access or a failed assertion."""
    try:
        if torch.cuda.is_initialized():
            synchronize()
    except RuntimeError:
        return True
    return False

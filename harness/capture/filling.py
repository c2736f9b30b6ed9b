"""Fills memory that no op has written, so that runs can be compared."""

from collections.abc import Callable

import torch

from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.tensors import storage_bytes
from harness.compare.memory import slabs
from harness.compare.snapshot import whole_elements
from harness.compare.values import has_arithmetic


def fill_with_pattern(tensor: torch.Tensor) -> None:
    """Fills the tensor's storage with varied, finite values.

    Zeros would hide a misplaced read, and NaN a misplaced `add_`.
    """
    memory = storage_bytes(tensor)
    if has_arithmetic(tensor.dtype):
        memory = whole_elements(memory, tensor.dtype)
    for (part,) in slabs(memory):
        places = torch.arange(part.start, min(part.stop, len(memory)), device=memory.device)
        values = places % 61 + 1
        memory[part] = (values % 2 if tensor.dtype == torch.bool else values).to(memory.dtype)


def with_garbage(byte: int, around: Callable[[Dispatched], object] | None = None) -> EveryOp:
    """A mode under which `torch.empty` and its kin give memory that holds this byte."""

    def fill(tensor: torch.Tensor) -> None:
        storage_bytes(tensor).fill_(byte & 1 if tensor.dtype == torch.bool else byte)

    return EveryOp(around, fill)

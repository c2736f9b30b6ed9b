"""Plain values and tensors as Python expressions."""

import ctypes
import math
from typing import Any

import torch

from harness.compare.snapshot import View, whole_elements
from harness.compare.values import has_arithmetic

MOST_ELEMENTS = 4096


def literal(value: object) -> str | None:
    """The source of a number, a text or one of torch's constants; None for anything else."""
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) in (type(None), bool, int, float, complex, str, bytes, range, slice, torch.Size):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else None


def numbers_literal(tensor: torch.Tensor) -> str:
    """The values as nested lists."""

    def text(values: Any) -> str:
        is_list = isinstance(values, list)
        return f"[{', '.join(map(text, values))}]" if is_list else _number(values, tensor.dtype)

    return text(tensor.tolist())


def storage_literal(memory: torch.Tensor, view: View, holds_data: bool) -> str:
    """The storage as a flat tensor of the view's dtype. A large one gets other values."""
    dtype = view.dtype
    readable = has_arithmetic(dtype) and not dtype.is_complex
    values = whole_elements(memory, dtype) if readable else memory
    device = "" if view.device.type == "cpu" else f", device={str(view.device)!r}"
    size = len(values)
    if size <= (MOST_ELEMENTS if holds_data else 0):
        text = f"torch.tensor({numbers_literal(values)}, dtype={values.dtype}{device})"
    elif values.is_floating_point():
        text = f"torch.randn({size}{device}).to({dtype})"
    else:
        low, high = (int(values.min()), int(values.max())) if holds_data else (0, 1)
        text = f"torch.randint({low}, {high + 1}, ({size},){device}).to({values.dtype})"
    return text if readable else f"{text}.view({dtype})"


def view_literal(flat: str, flat_dtype: torch.dtype, elements: int, view: View) -> str:
    """A view that covers its storage becomes a tensor of its own, as it most likely was."""
    flat += "" if flat_dtype == view.dtype else f".view({view.dtype})"
    dense = torch.empty(view.shape, device="meta")
    if (view.strides, dense.numel()) == (dense.stride(), elements):
        return flat if len(view.shape) == 1 else f"{flat}.view({view.shape}).detach()"
    return f"{flat}.as_strided({view.shape}, {view.strides}, {view.offset})"


def _in_float32(number: float) -> float:
    return ctypes.c_float(number).value


def _number(number: float, dtype: torch.dtype) -> str:
    if isinstance(number, float) and math.isfinite(number) and dtype.itemsize <= 4:
        near = (float(f"{number:.{digits}g}") for digits in range(1, 10))
        number = next((x for x in near if _in_float32(x) == number), number)
    return literal(number) or ""

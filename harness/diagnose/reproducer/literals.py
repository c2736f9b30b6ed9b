"""Plain values and tensors as Python expressions."""

import math

import torch

from harness.compare.snapshot import View, whole_elements
from harness.compare.values import has_arithmetic

_MOST_ELEMENTS = 4096


def literal(value: object) -> str | None:
    """The source of a number, a text or one of torch's constants; None for anything else."""
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) in (type(None), bool, int, float, complex, str, bytes, range, slice, torch.Size):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else None


def storage_literal(memory: torch.Tensor, view: View) -> str:
    """The storage as a flat tensor of the view's dtype. A large one gets other values."""
    dtype = view.dtype
    readable = has_arithmetic(dtype) and not dtype.is_complex
    values = whole_elements(memory, dtype) if readable else memory
    device = "" if view.device.type == "cpu" else f", device={str(view.device)!r}"
    size = len(values)
    if size <= _MOST_ELEMENTS:
        listed = ", ".join(_number(number, dtype) for number in values.tolist())
        text = f"torch.tensor([{listed}], dtype={values.dtype}{device})"
    elif values.is_floating_point():
        text = f"torch.randn({size}{device}).to({dtype})"
    else:
        low, high = int(values.min()), int(values.max())
        text = f"torch.randint({low}, {high + 1}, ({size},){device}).to({values.dtype})"
    return text if readable else f"{text}.view({dtype})"


def view_literal(flat: str, flat_dtype: torch.dtype, elements: int, view: View) -> str:
    """A view that covers its storage becomes a tensor of its own, as it most likely was."""
    flat += "" if flat_dtype == view.dtype else f".view({view.dtype})"
    dense = torch.empty(view.shape, device="meta")
    if (view.strides, dense.numel()) == (dense.stride(), elements):
        return flat if len(view.shape) == 1 else f"{flat}.view({view.shape}).detach()"
    return f"{flat}.as_strided({view.shape}, {view.strides}, {view.offset})"


def _number(number: float, dtype: torch.dtype) -> str:
    if isinstance(number, float) and math.isfinite(number) and dtype.itemsize <= 4:
        number = float(f"{number:.9g}")  # Enough to give the same float32.
    return literal(number) or ""

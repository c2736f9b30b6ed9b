"""`transposed`, `strided`, `padded`, `offset` and `unaligned`: the same values, laid out anew."""

import functools
from collections.abc import Sequence

import torch

from harness.compare.overlap import span
from harness.variants.placing import aligned, dense_strides, new_buffer, order_of
from harness.variants.variant import FOR_AUDIT, VariantKind

_Layout = tuple[Sequence[int], int]  # Strides and offset.


def _long_dimensions(tensor: torch.Tensor) -> list[int]:
    return [dimension for dimension in order_of(tensor) if tensor.shape[dimension] > 1]


def _transposed(tensor: torch.Tensor) -> _Layout | None:
    order = order_of(tensor)[::-1]
    return (dense_strides(tensor.shape, order), 0) if len(_long_dimensions(tensor)) > 1 else None


def _strided(tensor: torch.Tensor) -> _Layout | None:
    strides = [2 * step for step in dense_strides(tensor.shape, order_of(tensor))]
    return (strides, 0) if _long_dimensions(tensor) else None


def _padded(tensor: torch.Tensor) -> _Layout | None:
    """A layout with room between the rows, as in a slice of a fused projection."""
    dimensions = _long_dimensions(tensor)
    if len(dimensions) < 2:
        return None
    strides = dense_strides(tensor.shape, order_of(tensor))
    strides[dimensions[-1]] = aligned(tensor, strides[dimensions[-1]] + 1)
    return strides, 0


def _offset(tensor: torch.Tensor) -> _Layout:
    return dense_strides(tensor.shape, order_of(tensor)), aligned(tensor, 1)


LAYOUTS = {"transposed": _transposed, "strided": _strided, "padded": _padded, "offset": _offset}


def laid_out(tensor: torch.Tensor, word: str) -> torch.Tensor | None:
    """A copy in that layout, or None if the tensor has no such layout."""
    return (layout := LAYOUTS[word](tensor)) and _in_layout(tensor, *layout)


def _unaligned(tensor: torch.Tensor) -> torch.Tensor:
    return _in_layout(tensor, dense_strides(tensor.shape, order_of(tensor)), 1)


def _in_layout(tensor: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    reach = span(torch.empty_strided(tensor.shape, strides, device="meta"))
    buffer = new_buffer(tensor, offset + reach + aligned(tensor, 1))
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


LAYOUT_KINDS = [
    VariantKind.of_tensors(
        word,
        functools.partial(laid_out, word=word),
        keeps_values=True,
        covered_by="" if word == "offset" else "noncontiguous",
    )
    for word in LAYOUTS
]
UNALIGNED = VariantKind.of_tensors(
    "unaligned", _unaligned, keeps_values=True, used_by=[FOR_AUDIT], covered_by="offset"
)

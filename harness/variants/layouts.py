"""Other layouts for a tensor, and the words with which `unsupported=` names them."""

from collections.abc import Collection, Sequence

import torch

from harness.capture.filling import fill_with_pattern
from harness.compare.overlap import span
from harness.model.errors import DeclarationError, did_you_mean

_ALIGNMENT = 64  # Bytes. Kernels may count on aligned arguments, so an offset keeps to this.

_Layout = tuple[Sequence[int], int]  # Strides and offset.


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The strides of a tensor with no gaps. `order` lists its dimensions innermost first."""
    strides, step = [0] * len(shape), 1
    for dimension in order:
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return strides


def order_of(tensor: torch.Tensor) -> list[int]:
    if tensor.is_contiguous():
        return list(reversed(range(tensor.dim())))
    return sorted(range(tensor.dim()), key=lambda each: (tensor.stride(each), -each))


def aligned(tensor: torch.Tensor, elements: int) -> int:
    unit = _ALIGNMENT // tensor.element_size()
    return -(-elements // unit) * unit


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
_GROUPS = {"noncontiguous": ("transposed", "strided", "padded")}


def laid_out(tensor: torch.Tensor, word: str) -> torch.Tensor | None:
    """A copy in that layout, or None if the tensor has no such layout."""
    if not (layout := LAYOUTS[word](tensor)):
        return None
    strides, offset = layout
    reach = span(torch.empty_strided(tensor.shape, strides, device="meta"))
    buffer = new_buffer(tensor, offset + reach + aligned(tensor, 1))
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def new_buffer(like: torch.Tensor, elements: int) -> torch.Tensor:
    buffer = like.new_empty(elements)
    fill_with_pattern(buffer)
    return buffer


def unsupported_words(value: object, others: Collection[str]) -> set[str]:
    """The variants that a value of `unsupported=` names: layouts, or any of the `others`."""
    known, found = [*LAYOUTS, *others, *_GROUPS], set[str]()
    for word in value if isinstance(value, list | tuple | set) else [value]:
        if not isinstance(word, str) or word not in known:
            raise DeclarationError(
                f"{word!r} cannot be declared unsupported.{did_you_mean(word, known)} "
                f"The words are {', '.join(known)}."
            )
        found.update(_GROUPS.get(word, [word]))
    return found

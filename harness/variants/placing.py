"""Lays out the tensors that variants make."""

from collections.abc import Sequence

import torch

from harness.capture.filling import fill_with_pattern
from harness.compare.overlap import repeats

_ALIGNMENT = 64  # Bytes. Kernels may count on aligned arguments, so an offset keeps to this.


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


def new_buffer(like: torch.Tensor, elements: int) -> torch.Tensor:
    buffer = like.new_empty(elements)
    fill_with_pattern(buffer)
    return buffer


def in_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """A buffer of three such tensors, with this one's values at index 1."""
    size = aligned(tensor, tensor.numel())
    strides = [size, *dense_strides(tensor.shape, order_of(tensor))]
    buffer = new_buffer(tensor, 3 * size).as_strided([3, *tensor.shape], strides)
    buffer[1].copy_(tensor)
    return buffer


def with_values(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values in a new tensor with the dtype and, unless it is expanded, strides of `like`."""
    strides = dense_strides(like.shape, order_of(like)) if repeats(like) else like.stride()
    return like.new_empty_strided(like.shape, strides).copy_(values)

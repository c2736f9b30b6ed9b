"""The same call, with its arguments laid out in other ways."""

from collections.abc import Callable, Iterable, Sequence

import torch

from harness.checks.contracts.calls import FrozenCall, Tensors
from harness.compare.overlap import overlap, span
from harness.engine.scenario import fill_with_pattern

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


def _aligned(tensor: torch.Tensor, elements: int) -> int:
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
    strides[dimensions[-1]] = _aligned(tensor, strides[dimensions[-1]] + 1)
    return strides, 0


def _offset(tensor: torch.Tensor) -> _Layout:
    return dense_strides(tensor.shape, order_of(tensor)), _aligned(tensor, 1)


LAYOUTS = {"transposed": _transposed, "strided": _strided, "padded": _padded, "offset": _offset}
PIECES = "pieces"


def movable(call: FrozenCall) -> list[str]:
    """The tensors that can lie elsewhere. To move one that overlaps another changes the call."""
    tensors = call.tensors()
    return [
        path
        for path, tensor in tensors.items()
        if tensor.numel()
        and not any(overlap(tensor, other) for name, other in tensors.items() if name != path)
    ]


def relaid(call: FrozenCall, word: str, paths: Iterable[str]) -> FrozenCall | None:
    """The call with these tensors in that layout, or None if none of them has such a one."""
    tensors = call.tensors()
    chosen = {path: tensors[path] for path in paths}
    moved = _as_pieces(chosen) if word == PIECES else _each_alone(chosen, LAYOUTS[word])
    return call.with_tensors({**tensors, **moved}) if moved else None


def in_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """A buffer of three such tensors, with this one's values at index 1."""
    size = _aligned(tensor, tensor.numel())
    strides = [size, *dense_strides(tensor.shape, order_of(tensor))]
    buffer = _buffer(tensor, 3 * size).as_strided([3, *tensor.shape], strides)
    buffer[1].copy_(tensor)
    return buffer


def _each_alone(tensors: Tensors, lay_out: Callable[[torch.Tensor], _Layout | None]) -> Tensors:
    moved = {}
    for path, tensor in tensors.items():
        if layout := lay_out(tensor):
            strides, offset = layout
            reach = span(torch.empty_strided(tensor.shape, strides, device="meta"))
            buffer = _buffer(tensor, offset + reach + _aligned(tensor, 1))
            moved[path] = buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
    return moved


def _as_pieces(tensors: Tensors) -> Tensors:
    groups: dict[object, Tensors] = {}
    for path, tensor in tensors.items():
        groups.setdefault((tensor.dtype, tensor.device), {})[path] = tensor
    moved = {}
    for group in (group for group in groups.values() if len(group) > 1):
        rooms = {path: _aligned(tensor, tensor.numel() + 1) for path, tensor in group.items()}
        buffer, offset = _buffer(next(iter(group.values())), sum(rooms.values())), 0
        for path, tensor in group.items():
            strides = dense_strides(tensor.shape, order_of(tensor))
            moved[path] = buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
            offset += rooms[path]
    return moved


def _buffer(like: torch.Tensor, elements: int) -> torch.Tensor:
    buffer = like.new_empty(elements)
    fill_with_pattern(buffer)
    return buffer

"""The same call, with its arguments laid out in other ways."""

from collections.abc import Iterable

import torch

from harness.capture.frozen_call import FrozenCall, Tensors
from harness.compare.overlap import overlap
from harness.variants.layouts import LAYOUTS, aligned, dense_strides, laid_out, new_buffer, order_of

PIECES, CHANNELS_LAST = "pieces", "channels_last"
LAYOUT_WORDS = (*LAYOUTS, CHANNELS_LAST)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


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
    moved = _as_pieces(chosen) if word == PIECES else _each_alone(chosen, word)
    return call.with_tensors({**tensors, **moved}) if moved else None


def in_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """A buffer of three such tensors, with this one's values at index 1."""
    size = aligned(tensor, tensor.numel())
    strides = [size, *dense_strides(tensor.shape, order_of(tensor))]
    buffer = new_buffer(tensor, 3 * size).as_strided([3, *tensor.shape], strides)
    buffer[1].copy_(tensor)
    return buffer


def _each_alone(tensors: Tensors, word: str) -> Tensors:
    moved = {
        path: _channels_last(tensor) if word == CHANNELS_LAST else laid_out(tensor, word)
        for path, tensor in tensors.items()
    }
    return {path: tensor for path, tensor in moved.items() if tensor is not None}


def _channels_last(tensor: torch.Tensor) -> torch.Tensor | None:
    memory_format = _FORMATS.get(tensor.dim())
    if memory_format is None or tensor.is_contiguous(memory_format=memory_format):
        return None
    return tensor.contiguous(memory_format=memory_format)


def _as_pieces(tensors: Tensors) -> Tensors:
    groups: dict[object, Tensors] = {}
    for path, tensor in tensors.items():
        groups.setdefault((tensor.dtype, tensor.device), {})[path] = tensor
    moved = {}
    for group in (group for group in groups.values() if len(group) > 1):
        rooms = {path: aligned(tensor, tensor.numel() + 1) for path, tensor in group.items()}
        buffer, offset = new_buffer(next(iter(group.values())), sum(rooms.values())), 0
        for path, tensor in group.items():
            strides = dense_strides(tensor.shape, order_of(tensor))
            moved[path] = buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
            offset += rooms[path]
    return moved

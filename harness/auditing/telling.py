"""How much a call can show. Hypothesis begins with one that has no elements."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

import torch

from harness.capture.frozen_call import FrozenCall

_ENOUGH, _MANY = 4, 1 << 13  # Along a dimension, and in all.


class Size(IntEnum):
    EMPTY, SINGLE, TELLING = range(3)

    @property
    def words(self) -> str:
        return ("its first tensor has no elements", "each of its tensors has one element", "")[self]


def _size(shapes: Iterable[Sequence[int]]) -> Size:
    sizes = [torch.Size(each).numel() for each in shapes if len(each)]
    if sizes[:1] == [0]:  # The others are then weights, with nothing to apply them to.
        return Size.EMPTY
    return Size(min(max(sizes, default=Size.TELLING), Size.TELLING))


def size_of(call: FrozenCall) -> Size:
    return _size(view.shape for view in call.views.values())


def merit(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Orders an op's calls. The best has no empty or flat tensor, varied values, and is quick."""
    usable = (x.detach() for x in tensors if x.numel() > 1 and x.untyped_storage().nbytes())
    first = [each[(slice(_ENOUGH),) * each.dim()] for each in usable]
    floats = [x for x in first if x.is_floating_point() and x.element_size() > 1 and x.is_cpu]
    lengths = [min(size, _ENOUGH) for each in tensors for size in each.shape] or [_ENOUGH]
    return (
        int(_size(each.shape for each in tensors)),
        all(each.numel() for each in tensors),
        min(lengths) > 1,
        not floats or any(bool(each.min() != each.max()) for each in floats),
        -(sum(each.numel() for each in tensors) // _MANY).bit_length(),
        2 * sum(lengths) // len(lengths),
    )

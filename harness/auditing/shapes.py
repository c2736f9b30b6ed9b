"""Guesses at the same call with other sizes, or another rank."""

import math
from collections.abc import Callable, Iterator

import torch

from harness._torch.pytree import tree_leaves
from harness.auditing.guess import Guess
from harness.auditing.layouts import movable
from harness.capture.frozen_call import FrozenCall, Tensors
from harness.variants.layouts import dense_strides, order_of

SIZES, INNER_SIZES, EMPTY, RANKS = "sizes", "inner_sizes", "empty", "ranks"

_Change = Callable[[torch.Tensor], torch.Tensor]
_MOST_GROUPS = 2
# One more is just past the edge of a block of any smaller power of two.
_BLOCKS = (128, 1024)  # Only along a row are blocks as long as the second.
_MOST_GROWN = 1 << 16  # Elements.


def guesses(call: FrozenCall, is_interpreted: bool) -> Iterator[Guess]:
    """Rows are dear: attention squares their number, and Triton's interpreter takes them singly."""
    too_many = _BLOCKS if is_interpreted else _BLOCKS[1:]
    for guess in _all_guesses(call):
        if (guess.size or 0) - 1 not in too_many or _rows(guess.call) <= _rows(call):
            yield guess


def _rows(call: FrozenCall) -> int:
    return max(math.prod(view.shape[:-1]) for view in call.views.values())


def _all_guesses(call: FrozenCall) -> Iterator[Guess]:
    tensors = call.tensors()
    free = {path: tensors[path] for path in movable(call) if tensors[path].dim()}
    leading = list(dict.fromkeys(len(tensor) for tensor in free.values()))
    for size in leading[:_MOST_GROUPS]:
        group = {path: tensor for path, tensor in free.items() if len(tensor) == size}
        yield from _leading(call, tensors, group, size)
        # A size can agree by chance, as that of a bias does with the batch.
        shape = next(iter(group.values())).shape
        alike = {path: tensor for path, tensor in group.items() if tensor.shape == shape}
        if len(alike) < len(group):
            yield from _leading(call, tensors, alike, size)
    inner = (size for tensor in free.values() for size in reversed(tensor.shape[1:]) if size > 1)
    for size in list(dict.fromkeys(inner))[:_MOST_GROUPS]:
        yield from _inner(call, tensors, {p: x for p, x in free.items() if size in x.shape}, size)


def _leading(call: FrozenCall, tensors: Tensors, group: Tensors, size: int) -> Iterator[Guess]:
    others = [
        length
        for path, tensor in tensors.items()
        for length in (tensor.shape[1:] if path in group else tensor.shape)
    ]
    is_plain = _is_untied(call, tensors) and size not in others
    is_everything = all(path in group or tensor.numel() <= 1 for path, tensor in tensors.items())
    edges = _edges(group, size, lambda tensor: 1)
    for new in [*sorted({1, size - 1, 2 * size + 1, *edges} - {0, size}), 0]:
        changed = _changed(call, tensors, group, lambda x, n=new: _tiled(x, [0], n), {size: new})  # type: ignore[misc]
        word, change = (SIZES, f"leading size {new}") if new else (EMPTY, "no rows")
        yield Guess(
            word, change, [*group], changed, is_plain and (is_everything or new < size), new
        )
    rank = next(iter(group.values())).dim()
    changes: dict[str, _Change] = {"more": lambda tensor: torch.stack([tensor, tensor])}
    if rank > 1:
        changes["fewer"] = lambda tensor: tensor[0].clone()
    for how, reshape in changes.items():
        changed = _changed(call, tensors, group, reshape, {})
        yield Guess(RANKS, f"one dimension {how}", [*group], changed, is_plain and is_everything)


def _inner(call: FrozenCall, tensors: Tensors, group: Tensors, size: int) -> Iterator[Guess]:
    """Changes the size wherever it stands: in an activation, its weight and its bias."""
    known = {length for tensor in group.values() for length in tensor.shape}
    unknown = {x for p, tensor in tensors.items() if p not in group for x in tensor.shape} - known
    is_valid = _is_untied(call, tensors, size) and unknown <= {1}

    def resized(new: int) -> _Change:
        return lambda x: _tiled(x, [at for at, each in enumerate(x.shape) if each == size], new)

    edges = _edges(group, size, lambda tensor: tensor.shape.count(size))
    for new in sorted({1, size - 1, size + 1 + size % 2, *edges}):
        changed = _changed(call, tensors, group, resized(new), {size: new})
        yield Guess(
            INNER_SIZES, f"inner size {new} in place of {size}", [*group], changed, is_valid, new
        )


def _edges(group: Tensors, size: int, times: Callable[[torch.Tensor], int]) -> Iterator[int]:
    """The sizes just past a block's edge that keep the tensors small. `times` each has the size."""
    for new in (block + 1 for block in _BLOCKS if block > size):
        if all(x.numel() * (new / size) ** times(x) <= _MOST_GROWN for x in group.values()):
            yield new


def _is_untied(call: FrozenCall, tensors: Tensors, followed: int = 1) -> bool:
    """Whether no index or count ties the arguments together."""
    numbers = [value for value in tree_leaves(call.values) if type(value) is int]
    has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors.values())
    return not has_indices and all(number <= 1 or number == followed for number in numbers)


def _tiled(tensor: torch.Tensor, dimensions: list[int], new: int) -> torch.Tensor:
    """The tensor cut or repeated at its start, so that its last element stays the last."""
    tiled = tensor
    for dimension in dimensions:
        size = tensor.shape[dimension]
        places = torch.arange(size - new, size, device=tensor.device)
        tiled = tiled.movedim(dimension, 0)[places % size].movedim(0, dimension)
        if new > size and _has_fractions(tensor):  # Equal copies would tie in a sort or an argmax.
            repeats = places.div(size, rounding_mode="floor") / (new / size)
            shape = [-1, *[1] * (tensor.dim() - dimension - 1)]
            tiled = tiled * (1 + repeats / 4).view(shape)
    strides = dense_strides(tiled.shape, order_of(tensor))
    return tensor.new_empty_strided(tiled.shape, strides).copy_(tiled)


def _has_fractions(tensor: torch.Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.dtype.itemsize > 1
    return is_float and bool(tensor.frac().nan_to_num(0).any())


def _changed(
    call: FrozenCall, tensors: Tensors, group: Tensors, change: _Change, sizes: dict[int, int]
) -> FrozenCall:
    """The call with the group changed. Numbers that repeat a shape or a size follow it."""
    new = {path: change(tensor) for path, tensor in group.items()}
    shapes = [(list(group[path].shape), list(new[path].shape)) for path in group]
    shapes += [(before[1:], after[1:]) for before, after in shapes if sizes and before[1:]]
    shapes += [([before], [after]) for before, after in sizes.items() if before > 1]

    def follow(value: object) -> object:
        if type(value) is int and value > 1:
            return sizes.get(value, value)
        if isinstance(value, list | tuple) and all(type(item) is int for item in value):
            return next((type(value)(now) for was, now in shapes if was == list(value)), value)
        return value

    values = {name: follow(value) for name, value in call.values.items()}
    return call.with_tensors({**tensors, **new}, values)

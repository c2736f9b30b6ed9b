"""Guesses at the same call with another leading size, or another rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from harness._torch.pytree import tree_leaves
from harness.auditing.layouts import movable
from harness.checks.contracts.calls import FrozenCall, Tensors
from harness.engine.layouts import dense_strides, order_of

SIZES, RANKS = "sizes", "ranks"

_Change = Callable[[torch.Tensor], torch.Tensor]
_MOST_GROUPS = 2


@dataclass(frozen=True)
class Guess:
    word: str
    change: str  # In words.
    tensors: str  # Those that it is made to.
    call: FrozenCall
    # False if the arguments may no longer fit together, so that a crash would be the audit's doing.
    is_surely_valid: bool

    @property
    def title(self) -> str:
        return f"{self.change} for {self.tensors}"


def guesses(call: FrozenCall) -> Iterator[Guess]:
    tensors = call.tensors()
    free = {path: tensors[path] for path in movable(call) if tensors[path].dim()}
    leading = list(dict.fromkeys(len(tensor) for tensor in free.values()))
    for size in leading[:_MOST_GROUPS]:
        group = {path: tensor for path, tensor in free.items() if len(tensor) == size}
        yield from _guesses_for(call, tensors, group, size)
        # A size can agree by chance, as that of a bias does with the batch.
        shape = next(iter(group.values())).shape
        alike = {path: tensor for path, tensor in group.items() if tensor.shape == shape}
        if len(alike) < len(group):
            yield from _guesses_for(call, tensors, alike, size)


def _guesses_for(call: FrozenCall, tensors: Tensors, group: Tensors, size: int) -> Iterator[Guess]:
    names = ", ".join(f"`{path}`" for path in group)
    is_plain = _has_only_plain_sizes(call, tensors, group, size)
    is_everything = all(path in group or tensor.numel() <= 1 for path, tensor in tensors.items())
    for new in sorted({1, size - 1, 2 * size + 1} - {0, size}):
        changed = _changed(call, tensors, group, _with_rows(new), {size: new})
        is_valid = is_plain and (is_everything or new < size)
        yield Guess(SIZES, f"leading size {new}", names, changed, is_valid)
    rank = next(iter(group.values())).dim()
    changes: dict[str, _Change] = {"more": lambda tensor: torch.stack([tensor, tensor])}
    if rank > 1:
        changes["fewer"] = lambda tensor: tensor[0].clone()
    for how, change in changes.items():
        changed = _changed(call, tensors, group, change, {})
        yield Guess(RANKS, f"one dimension {how}", names, changed, is_plain and is_everything)


def _has_only_plain_sizes(call: FrozenCall, tensors: Tensors, group: Tensors, size: int) -> bool:
    """Whether no index, count or second use of the size ties the arguments together."""
    numbers = [value for value in tree_leaves(call.values) if type(value) is int]
    others = [
        length
        for path, tensor in tensors.items()
        for length in (tensor.shape[1:] if path in group else tensor.shape)
    ]
    has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors.values())
    return not has_indices and size not in others and all(number <= 1 for number in numbers)


def _with_rows(rows: int) -> _Change:
    def change(tensor: torch.Tensor) -> torch.Tensor:
        tiled = tensor.repeat(-(-rows // len(tensor)), *[1] * (tensor.dim() - 1))[:rows]
        strides = dense_strides(tiled.shape, order_of(tensor))
        return tensor.new_empty_strided(tiled.shape, strides).copy_(tiled)

    return change


def _changed(
    call: FrozenCall, tensors: Tensors, group: Tensors, change: _Change, sizes: dict[int, int]
) -> FrozenCall:
    """The call with the group changed. Numbers that repeat a shape or a size follow it."""
    new = {path: change(tensor) for path, tensor in group.items()}
    shapes = [(list(group[path].shape), list(new[path].shape)) for path in group]

    def follow(value: object) -> object:
        if type(value) is int and value > 1:
            return sizes.get(value, value)
        is_sizes = isinstance(value, list) and all(type(item) is int for item in value)
        return next((after for before, after in shapes if is_sizes and before == value), value)

    values = {name: follow(value) for name, value in call.values.items()}
    return call.with_tensors({**tensors, **new}, values)

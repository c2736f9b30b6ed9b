"""Later calls that differ from a case's first: other floats, other layouts, shared memory."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from harness._torch.pytree import leaves_by_path, tree_flatten, tree_unflatten
from harness._torch.tensors import is_plain
from harness.compare.leaves import address
from harness.compare.overlap import repeats, span
from harness.engine.arguments import Arguments
from harness.engine.scenario import Given
from harness.variants.layouts import LAYOUTS, laid_out, new_buffer

FLOATS, OVERLAP = "floats", "overlap"
# Dynamo makes a float symbolic at its second value. Below 1, a probability stays one.
_FACTORS = (0.5, 0.25, 0.75)
_MOST_MOVED, _MOST_PAIRS = 8, 2

Change = Callable[[Given], Given]


@dataclass(frozen=True)
class Variant:
    word: str
    places: Mapping[str, int]  # By path, the index of each leaf that it changes.
    shift: int = 0  # Of an overlap, in elements.

    @property
    def title(self) -> str:
        paths = [f"`{path}`" for path in self.places]
        if self.word == OVERLAP:
            return " overlapping ".join(reversed(paths))
        return f"{'other values of' if self.word == FLOATS else self.word} {', '.join(paths)}"

    @property
    def keeps_values(self) -> bool:
        return self.word in LAYOUTS

    @property
    def changes(self) -> list[Change]:
        """One for each later call."""
        factors = _FACTORS if self.word == FLOATS else [1]
        return [functools.partial(self._apply, factor) for factor in factors]

    def _apply(self, factor: float, given: Given) -> Given:
        leaves, layout = tree_flatten(given)
        old = [leaves[at] for at in self.places.values()]
        new: Sequence[object]
        if self.word == FLOATS:
            new = [(value or 1.0) * factor for value in old]
        else:
            data = [tensor.detach() for tensor in old]
            moved = (
                _overlapping(data[0], data[1], self.shift)
                if self.word == OVERLAP
                else [laid_out(each, self.word) for each in data]
            )
            new = list(map(_in_place_of, old, moved))
        for at, value in zip(self.places.values(), new, strict=True):
            leaves[at] = value
        changed: Given = tree_unflatten(leaves, layout)
        return changed


def unchanged(given: Given) -> Given:
    return given


def _overlapping(
    written: torch.Tensor, other: torch.Tensor, shift: int
) -> list[torch.Tensor | None]:
    buffer = new_buffer(written, max(span(written), span(other) + shift))
    second = buffer.as_strided(other.shape, other.stride(), shift).copy_(other)
    return [buffer.as_strided(written.shape, written.stride()).copy_(written), second]


def _in_place_of(old: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
    assert new is not None
    new = new.detach().requires_grad_() if old.requires_grad else new
    vars(new).update(vars(old))  # Such as the marks of mark_dynamic.
    return new


def single_variants(arguments: Arguments) -> list[Variant]:
    """The variants of a call that change one argument each."""
    leaves = _leaves(arguments)
    floats = [path for path, x in leaves.items() if type(x) is float and math.isfinite(x)]
    found = [(FLOATS, path) for path in floats[:_MOST_MOVED]]
    movable = list(_movable(arguments).items())[:_MOST_MOVED]
    found += [(word, path) for word in LAYOUTS for path, x in movable if LAYOUTS[word](x)]
    return [Variant(word, {path: list(leaves).index(path)}) for word, path in found]


def overlaps(arguments: Arguments, written: Collection[str]) -> Iterator[Variant]:
    """The variants in which another argument lies in the memory of a written one."""
    paths = list(_leaves(arguments))
    tensors = {path: x for path, x in _movable(arguments).items() if not x.requires_grad}
    pairs = (
        (one, other)
        for one, other in itertools.permutations(tensors, 2)
        if one in written
        and (other not in written or paths.index(one) < paths.index(other))
        and (tensors[one].dtype, tensors[one].device)
        == (tensors[other].dtype, tensors[other].device)
    )
    for pair in itertools.islice(pairs, _MOST_PAIRS):
        yield Variant(
            OVERLAP, {path: paths.index(path) for path in pair}, int(tensors[pair[0]].numel() > 1)
        )


def _leaves(arguments: Arguments) -> dict[str, object]:
    """By path, in the order of `tree_flatten`."""
    named = [*zip(arguments.order, arguments.args, strict=False), *arguments.kwargs.items()]
    return {path: x for name, each in named for path, x in leaves_by_path(each, name).items()}


def _movable(arguments: Arguments) -> dict[str, torch.Tensor]:
    """The tensors that can lie elsewhere. To move one that shares memory changes the call."""
    values = arguments.values()
    addresses = list(map(address, [*values.values(), *arguments.hidden(values).values()]))
    return {
        path: each
        for path, each in _leaves(arguments).items()
        if type(each) is torch.Tensor
        and is_plain(each)
        and each.numel()
        and each.is_leaf
        and not (repeats(each) or each.is_conj() or each.is_neg())
        and addresses.count(address(each)) == 1
    }

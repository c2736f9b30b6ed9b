"""What one run of a Python function has left, as values by path."""

import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from harness._torch.substitutes import Substitutes
from harness._torch.tensors import is_plain
from harness.capture.holders import Entries, Holder
from harness.capture.python_state import PythonState, shown, words_for
from harness.compare.leaves import PRIMITIVES, children, is_a, key_suffix
from harness.watching.graph_values import leaves

_ORDER = "the order of the keys of {}"


class _Words:
    """A description, which is compared and shown as it is."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Left:
    """It stays as it is when the state is restored."""

    result: object
    changes: Mapping[Holder, Entries]
    substitutes: Substitutes


class Outcomes:
    """Describes all runs of one call alike: each has the entries that any has changed."""

    def __init__(self, state: PythonState, arguments: set[int]) -> None:
        """`arguments` are the ids of the graph's tensors."""
        self._state, self._arguments = state, arguments
        self._changed: dict[Holder, dict[Any, None]] = {}
        self._gradients: dict[int, None] = {}

    def widen(self, left: Left) -> bool:
        """Takes in what a run has changed, and returns whether any of that is new."""
        size = self._size()
        for holder, now in left.changes.items():
            was = self._state.holders[holder][1]
            keys = (x for x in {**was, **now} if was.get(x, self) is not now.get(x, self))
            self._changed.setdefault(holder, {}).update(dict.fromkeys(keys))
        self._gradients |= dict.fromkeys(left.substitutes.gradients)
        return self._size() != size

    def _size(self) -> int:
        return len(self._gradients) + sum(1 + len(each) for each in self._changed.values())

    def values(self, left: Left) -> dict[str, object]:
        roots = {"result": left.result}
        for holder, keys in self._changed.items():
            path, was = self._state.holders[holder]
            now = left.changes.get(holder, was)
            roots |= {shown(path + holder.suffix(key)): now[key] for key in keys if key in now}
            if holder.is_ordered:
                roots[_ORDER.format(shown(path))] = _order(now)
        for key in self._gradients:
            owner, path = self._state.objects[key]
            assert isinstance(owner, torch.Tensor)
            roots[f"{shown(path)}.grad"] = left.substitutes.gradients.get(key, owner.grad)
        seen = set[int]()
        return dict(x for path, each in roots.items() for x in self._parts(each, path, left, seen))

    def _parts(
        self, value: Any, path: str, left: Left, seen: set[int]
    ) -> Iterator[tuple[str, Any]]:
        """What was there before the call is compared by identity, and its changes by themselves."""
        known = self._state.objects.get(id(value))
        if is_a(value, (*PRIMITIVES, _Words)) and not is_a(value, numpy.generic):
            yield path, value
        elif is_a(value, torch.Tensor) and (not known or id(value) in self._arguments):
            own = left.substitutes.of(value)
            yield from [(path, own)] if is_plain(own) else leaves({path: own})
        elif is_a(value, (numpy.ndarray, numpy.generic)):  # Dynamo makes an array of a scalar.
            yield path, numpy.array(value)
        elif known and not is_a(value, (tuple, frozenset, types.MethodType, types.FunctionType)):
            yield path, _Words(f"the object that `{shown(known[1])}` was")
        elif (held := children(value)) is None or id(value) in seen:
            # Dynamo returns a list's iterator for a generator.
            yield path, _Words("an iterator" if is_a(value, Iterator) else words_for(value))
        else:
            yield path, _Words(f"a {type(value).__name__}")
            if is_a(value, Mapping):
                yield _ORDER.format(path), _order(value)
            seen.add(id(value))
            for suffix, each in held.items():
                if not suffix.startswith(".__"):
                    yield from self._parts(each, path + suffix, left, seen)
            seen.remove(id(value))


def _order(mapping: Mapping[Any, object]) -> _Words:
    return _Words(", ".join(key_suffix(key)[1:-1] for key in mapping) or "empty")

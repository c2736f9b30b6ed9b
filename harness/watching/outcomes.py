"""What one run of a Python function has left, as values by path."""

import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from harness._torch.substitutes import Substitutes
from harness._torch.tensors import is_plain
from harness.capture.holders import Entries, Holder, holders_of
from harness.capture.python_state import PythonState, shown, words_for
from harness.compare.leaves import PRIMITIVES, is_a, key_suffix
from harness.watching.graph_values import leaves

_ORDER = "list({})"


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
        elif is_a(value, Iterator):  # Dynamo returns a list's for a generator.
            yield path, _Words("an iterator")
        else:
            yield path, _Words(words_for(value))
            if id(value) not in seen and not is_a(value, (types.FunctionType, type)):
                for part, each in _held(value, path):
                    yield from self._parts(each, part, left, seen | {id(value)})


def _held(value: Any, path: str) -> Iterator[tuple[str, object]]:
    if is_a(value, tuple):
        yield from ((f"{path}[{at}]", each) for at, each in enumerate(tuple.__iter__(value)))
    for holder in holders_of(value):
        entries = holder.read()
        if holder.is_ordered:
            yield _ORDER.format(path), _order(entries)
        parts = ((holder.suffix(key), each) for key, each in entries.items())
        yield from (
            (shown(path + suffix), x) for suffix, x in parts if not suffix.startswith(".__")
        )


def _order(mapping: Mapping[Any, object]) -> _Words:
    return _Words(f"[{', '.join(key_suffix(key)[1:-1] for key in mapping)}]")

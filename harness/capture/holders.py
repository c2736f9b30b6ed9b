"""`Holder`: a place in which Python keeps values, and which can be read and written as a whole."""

import functools
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from harness.compare.leaves import is_a, is_under_test, key_suffix
from harness.system.origins import Origin, origin_of_module

Entries = dict[Any, object]
_CONTAINERS = (OrderedDict, dict, list, deque, set)
_OF_TORCH = torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.distributions.Distribution


@dataclass(frozen=True, eq=False)
class Holder:
    """None of its functions runs a method of the user's."""

    owner: object
    read: Callable[[], Entries]
    write: Callable[[Entries], None]
    suffix: Callable[[Any], str]  # What leads from the owner's path to that of an entry.
    is_ordered: bool = False  # Whether the order of its keys is part of its value.


def holders_of(value: Any) -> Iterator[Holder]:
    kind: Any = type(value)
    if issubclass(kind, type):
        yield from [_of_class(value)] if is_under_test(value) else []
        return
    if base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
        yield _of_container(value, base)
    if kind is types.CellType:
        yield _of_descriptors(value, {"": vars(kind)["cell_contents"]}, str)
    elif has_attributes(kind):
        with suppress(AttributeError):
            yield of_names(object.__getattribute__(value, "__dict__"), ".")
        if slots := _slots_of(kind):
            yield _of_descriptors(value, slots, ".{}".format)


def can_be_restored(kind: Any) -> bool:
    """Returns whether holders cover all that Python code can change in such an object."""
    return has_attributes(kind) or issubclass(kind, (*_CONTAINERS, type, types.CellType))


@functools.lru_cache(maxsize=1024)
def has_attributes(kind: Any) -> bool:
    """Those of Python's own classes, such as loggers and queues, are none of a function's state."""
    if issubclass(kind, types.FunctionType | types.SimpleNamespace):
        return True
    if origin_of_module(kind.__module__) is Origin.TORCH:
        return issubclass(kind, _OF_TORCH)
    return kind.__module__ in ("argparse", "collections", "types") or is_under_test(kind)


def of_names(names: dict[str, object], prefix: str) -> Holder:
    """Holds attributes or globals. No name that stays is ever missing in it."""

    def write(entries: Entries) -> None:
        names.update(entries)
        for gone in names.keys() - entries.keys():
            del names[gone]

    return Holder(names, names.copy, write, f"{prefix}{{}}".format)


def _of_container(value: Any, base: Any) -> Holder:
    def read() -> Entries:
        if base is set:
            return {each: each for each in set.copy(value)}
        return dict(
            base.items(value) if issubclass(base, dict) else enumerate(base.__iter__(value))
        )

    def write(entries: Entries) -> None:
        base.clear(value)
        if issubclass(base, dict):
            for key, each in entries.items():
                base.__setitem__(value, key, each)
        else:
            (base.update if base is set else base.extend)(value, entries.values())

    return Holder(value, read, write, key_suffix, issubclass(base, dict))


def _of_class(value: type) -> Holder:
    def write(entries: Entries) -> None:
        for name in vars(value).keys() - entries.keys():
            type.__delattr__(value, name)
        for name, each in entries.items():
            if vars(value).get(name, entries) is not each:
                type.__setattr__(value, name, each)

    return Holder(value, vars(value).copy, write, ".{}".format)


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> dict[str, Any]:
    own = (vars(each) for each in kind.__mro__ if is_under_test(each))
    return {n: x for each in own for n, x in each.items() if is_a(x, types.MemberDescriptorType)}


def _of_descriptors(value: object, slots: dict[str, Any], suffix: Callable[[Any], str]) -> Holder:
    def read() -> Entries:
        entries: Entries = {}
        for name, slot in slots.items():
            with suppress(AttributeError, ValueError):  # It is empty.
                entries[name] = slot.__get__(value)
        return entries

    def write(entries: Entries) -> None:
        for name in read().keys() - entries.keys():
            slots[name].__delete__(value)
        for name, each in entries.items():
            slots[name].__set__(value, each)

    return Holder(value, read, write, suffix)

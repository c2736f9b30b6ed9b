"""`PythonState`: the Python objects that a call can reach, as they were before it."""

import enum
import functools
import gc
import re
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch

from harness.capture.captured import global_chains
from harness.capture.holders import Entries, Holder, holders_of, of_names
from harness.compare.leaves import PRIMITIVES, is_a, is_under_test
from harness.system.origins import origin_of_file, origin_of_module

MOST_OBJECTS = 200_000
_CHANGES_SHOWN = 3
_LONGEST = 60  # Characters of a value.
_CONSTANTS = (*PRIMITIVES, torch.dtype, torch.device, torch.layout, slice, range)
# They never change, and lead to what may.
_WRAPPERS = (
    *(types.MethodType, functools.partial, property, staticmethod, classmethod),
    *(types.MappingProxyType, functools.cached_property, type(functools.cache(len))),
)


class TooMuchStateError(Exception):
    pass


class PythonState:
    """It goes into the closures and globals of the functions whose code it `follows`."""

    def __init__(
        self, roots: Mapping[str, object], follows: Callable[[types.CodeType], bool]
    ) -> None:
        self._follows = follows
        self.objects: dict[int, tuple[object, str]] = {}  # By id, each with its path.
        self.holders: dict[Holder, tuple[str, Entries]] = {}  # With its path and what it held.
        self.codes: set[types.CodeType] = set()  # Those whose variables are among the holders.
        self._roots, self._scopes = dict(roots), set[int]()
        self._globals: dict[str, object] = {}  # Those that are used, by path.
        self._pending = deque(roots.items())
        self._explore()

    def add_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self._see_code(code, scope)
        self._explore()

    def changes(self) -> dict[Holder, Entries]:
        """Returns what each holder that has changed holds now."""
        now = ((holder, holder.read(), was) for holder, (_, was) in self.holders.items())
        return {holder: entries for holder, entries, was in now if not _same(entries, was)}

    def restore(self, changes: Mapping[Holder, Entries]) -> None:
        for holder in changes:
            holder.write(self.holders[holder][1])

    def in_words(self) -> dict[str, str]:
        """Returns each value by its path. It keeps nothing alive."""
        values = self._roots | self._globals
        for holder, (path, entries) in self.holders.items():
            if id(holder.owner) not in self._scopes:
                values |= {path + holder.suffix(key): each for key, each in entries.items()}
        return {path: words_for(each) for path, each in values.items()}

    def _explore(self) -> None:
        while self._pending:
            path, value = self._pending.popleft()
            if is_a(value, _CONSTANTS) or id(value) in self.objects:
                continue
            if len(self.objects) == MOST_OBJECTS:
                raise TooMuchStateError
            self.objects[id(value)] = value, path
            for holder in holders_of(value):
                self.holders[holder] = path, (entries := holder.read())
                self._pending += ((path + holder.suffix(key), x) for key, x in entries.items())
            self._pending += self._others(value, path)

    def _others(self, value: Any, path: str) -> Iterator[tuple[str, object]]:
        """Yields what the value leads to, besides its entries."""
        if is_a(value, tuple):
            yield from ((f"{path}[{at}]", x) for at, x in enumerate(tuple.__iter__(value)))
        elif is_a(value, _WRAPPERS):
            yield from ((path, each) for each in gc.get_referents(value))
        elif is_a(value, types.FunctionType) and self._follows(code := value.__code__):
            yield from zip(code.co_freevars, value.__closure__ or (), strict=True)
            yield f"{code.co_name}.__defaults__", value.__defaults__
            yield f"{code.co_name}.__kwdefaults__", value.__kwdefaults__
            self._see_code(code, value.__globals__)
        kind = value if is_a(value, type) else type(value)
        if kind is value or id(kind) not in self.objects:
            yield from ((each.__name__, each) for each in kind.__mro__ if is_under_test(each))

    def _see_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.codes.update(with_inner_codes(code))
        if not origin_of_file(code.co_filename).is_under_test:
            return
        for chain in global_chains(code):
            names, prefix = scope, ""
            for name in chain:
                if id(names) not in self._scopes:
                    self._scopes.add(id(names))
                    holder = of_names(names, prefix)
                    self.holders[holder] = "", holder.read()
                value = self._globals[prefix + name] = names.get(name)
                self._pending.append((prefix + name, value))
                if not is_a(value, types.ModuleType):
                    break
                names, prefix = vars(value), f"{prefix}{name}."
                if not origin_of_module(names.get("__name__")).is_under_test:
                    break


def with_inner_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from with_inner_codes(each)


def _same(one: Entries, other: Entries) -> bool:
    if len(one) != len(other):
        return False
    pairs = zip(one.items(), other.items(), strict=True)
    return all(x is y and (a is b or (type(a) is int and a == b)) for (a, x), (b, y) in pairs)


def words_for(value: Any) -> str:
    """Describes a value without what it holds, and without running any code of the user's."""
    if type(value) in _CONSTANTS:
        return repr(value)[:_LONGEST]
    if is_a(value, (torch.Tensor, numpy.ndarray)):
        return "a tensor"
    if is_a(value, types.FunctionType):
        return name_of_code(value.__code__)
    kinds = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
    if is_a(value, (type, *kinds)):
        return f"`{value.__qualname__}`"
    return f"`{value._name_}`" if is_a(value, enum.Enum) else f"a {type(value).__name__}"


def name_of_code(code: types.CodeType) -> str:
    return f"`{code.co_name}` ({Path(code.co_filename).name}:{code.co_firstlineno})"


def shown(path: str) -> str:
    """Leaves torch's tables of submodules and parameters out of a path."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", path)


def what_has_changed(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Takes the `in_words` of two calls, and returns a line for each of the first differences."""
    lines, told = list[str](), list[str]()
    for path in {**now, **earlier}:
        was, new = earlier.get(path), now.get(path)
        if was == new or "dynamo" in path or "_is_torch_compile" in path:
            continue
        if not path.startswith(tuple(told)):
            told += [f"{path}.", f"{path}["]
            text = f"was {was}, and is {new or 'gone'}" if was else f"is new: {new}"
            lines.append(f"`{shown(path)}` {text}")
    more = len(lines) - _CHANGES_SHOWN
    return [*lines[:_CHANGES_SHOWN], *([f"and {more} more"] if more > 0 else [])]

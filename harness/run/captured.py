"""State that a function reaches without being passed it: its module, closure and globals."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.tensors import storage_bytes
from harness.compare.leaves import as_tensor, children, is_library_code, walk


@dataclass(frozen=True)
class Variable:
    name: str
    get: Callable[[], object]
    set: Callable[[object], None]


def owner_of(function: object) -> object | None:
    """What the function calls `self`."""
    if inspect.ismethod(function):
        return function.__self__
    return function if children(function) is not None else None


def captured_variables(function: object) -> list[Variable]:
    """The closure cells and globals that the function, and helpers in its file, read or write."""
    variables: dict[tuple[int, str], Variable] = {}
    pending = list(_functions_behind(function))
    files = {each.__code__.co_filename for each in pending}
    done = set()
    if isinstance(function, functools.partial):
        bound = (function.args, function.keywords)
        variables[0, ""] = Variable("partial", lambda: bound, lambda _: None)
    while pending:
        current = pending.pop()
        if current in done:
            continue
        done.add(current)
        for holder, variable in _variables_of(current):
            variables[id(holder), variable.name] = variable
            helpers = _functions_behind(variable.get())
            pending += [each for each in helpers if each.__code__.co_filename in files]
    return list(variables.values())


def _functions_behind(value: object) -> Iterator[types.FunctionType]:
    if isinstance(value, functools.partial):
        yield from _functions_behind(value.func)
    elif isinstance(value, torch.nn.Module):
        for module in value.modules():
            yield from _functions_behind(type(module).forward)
    elif inspect.ismethod(value):
        yield from _functions_behind(value.__func__)
    elif isinstance(value, types.FunctionType):
        if not is_library_code(value.__globals__.get("__name__")):
            yield value
        yield from _functions_behind(getattr(value, "__wrapped__", None))


def _variables_of(function: types.FunctionType) -> Iterator[tuple[object, Variable]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            cell.cell_contents  # noqa: B018
            read = functools.partial(getattr, cell, "cell_contents")
            yield cell, Variable(name, read, functools.partial(setattr, cell, "cell_contents"))
    scope = function.__globals__
    for name in _global_names(function.__code__):
        if name in scope:
            write = functools.partial(scope.__setitem__, name)
            yield scope, Variable(name, functools.partial(scope.get, name), write)


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


@contextmanager
def preserved(function: object, factory: object) -> Iterator[None]:
    """Undoes what a run does to the function's state, and to tensors that the factory reuses."""
    variables = captured_variables(function)
    state = [owner_of(function), *(variable.get() for variable in variables)]
    reused = [variable.get() for variable in captured_variables(factory)]
    with ExitStack() as undo:
        for variable in variables:
            undo.callback(variable.set, variable.get())
        for _, value in walk(state, ""):
            for container in _containers(value):
                undo.callback(_refill, container, copy.copy(container))
        for _, value in walk([state, reused], ""):
            if isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())
            elif (tensor := as_tensor(value)) is not None:
                undo.callback(_restore_tensor, tensor, tensor.data, storage_bytes(tensor).clone())
        yield


def _containers(value: object) -> Iterator[Any]:
    if isinstance(value, list | dict | set | deque):
        yield value
    elif children(value) is not None and hasattr(value, "__dict__"):
        yield vars(value)
        if isinstance(value, torch.nn.Module):  # Its tables of buffers and parameters.
            yield from (table for table in vars(value).values() if isinstance(table, dict))


def _refill(container: Any, saved: Any) -> None:
    def identities(held: Any) -> list[int]:
        return [*map(id, held), *map(id, held.values() if isinstance(held, dict) else ())]

    if identities(container) != identities(saved):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _restore_tensor(tensor: torch.Tensor, original: torch.Tensor, saved: torch.Tensor) -> None:
    if not tensor.is_set_to(original):
        tensor.data = original
    if original.untyped_storage().nbytes() < len(saved):
        original.untyped_storage().resize_(len(saved))
    memory = storage_bytes(original)[: len(saved)]
    if not torch.equal(memory, saved):
        memory.copy_(saved)

"""Undoes what a run does to state that outlives it."""

import copy
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from harness._torch.tensors import storage_bytes
from harness.capture.captured import Variable, captured_variables
from harness.compare.leaves import as_tensor, children, walk
from harness.compare.memory import copy_into, equal, kept


class Undo(ExitStack):
    """Puts back, on exit, each value as it was when it was first saved."""

    def __init__(self) -> None:
        super().__init__()
        self._objects: dict[int, object] = {}
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def save_all(self, owner: object, variables: list[Variable]) -> None:
        for _, value in walk(owner, ""):
            self.save(value)
        for variable in variables:
            self.save_variable(variable)

    def save_variable(self, variable: Variable) -> None:
        self.save_binding(variable)
        for _, value in walk(variable.get(), ""):
            self.save(value)

    def save_binding(self, variable: Variable) -> None:
        self.callback(_rebind, variable, variable.get())

    def save_tensors(self, root: object) -> None:
        """Saves the tensors and generators in a value, and leaves its containers alone."""
        for _, value in walk(root, ""):
            if isinstance(value, torch.Generator) or as_tensor(value) is not None:
                self.save(value)

    def save(self, value: object) -> None:
        if id(value) in self._objects:
            return
        self._objects[id(value)] = value
        if isinstance(value, torch.Generator):
            self.callback(value.set_state, value.get_state())
        elif (tensor := as_tensor(value)) is not None:
            self.save_bytes(tensor)
            self.callback(_restore_layout, tensor, tensor.data)
            if tensor.is_leaf and tensor.requires_grad:  # A sequence may make backward passes.
                self.callback(setattr, tensor, "grad", tensor.grad)
        else:
            self.save_container(value)

    def save_container(self, value: object) -> None:
        for container in _containers(value):
            self.callback(_refill, container, copy.copy(container))

    def save_bytes(self, tensor: torch.Tensor) -> None:
        """Saves the storage, and does not keep it alive."""
        if (storage := tensor.untyped_storage()) not in self._storages:
            self._storages.add(storage)
            self.callback(_restore_bytes, weakref.ref(storage), kept(storage_bytes(tensor)))


def save_reused(factory: object, given: object, undo: Undo) -> Callable[[object], None]:
    """Covers what the factory may reuse. Returns a function for the arguments that it hands out.

    The factory's own state, such as a count of its calls, is left alone. What it is `given` are
    its params and fixtures.
    """
    reusable = [given, *(variable.get() for variable in captured_variables(factory))]
    outliving = {id(value): value for _, value in walk(reusable, "")}
    undo.save_tensors(reusable)
    for value in outliving.values():
        # A sequence may step an optimizer or a scheduler, or switch a module to `eval()`.
        if inspect.isgeneratorfunction(factory) and hasattr(type(value), "load_state_dict"):
            undo.save_all([value, vars(value)], [])

    def cover(arguments: object) -> None:
        for _, value in walk(arguments, ""):
            if id(value) in outliving:
                undo.save(value)

    return cover


def _rebind(variable: Variable, value: object) -> None:
    if variable.get() is not value:
        variable.set(value)


def _containers(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        return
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


def _restore_layout(tensor: torch.Tensor, original: torch.Tensor) -> None:
    if not tensor.is_set_to(original):
        tensor.data = original


def _restore_bytes(held: weakref.ref[torch.UntypedStorage], saved: torch.Tensor) -> None:
    if (storage := held()) is None:
        return
    if storage.nbytes() < len(saved):
        storage.resize_(len(saved))
    memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[: len(saved)]
    if not equal(memory, saved):
        copy_into(memory, saved)

"""Undoes what a run does to state that outlives it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from harness._torch.tensors import storage_bytes
from harness.compare.leaves import as_tensor, children, walk
from harness.compare.memory import copy_into, equal, kept
from harness.engine.captured import Variable, captured_variables


@contextmanager
def preserved(
    owner: object, variables: list[Variable], factory: object
) -> Iterator[Callable[[object], None]]:
    """Covers the function's state. Yields a function that covers what the factory hands out.

    Only objects that the factory reuses need that. Its own state, such as a count of its calls,
    is left alone.
    """
    reusable = [variable.get() for variable in captured_variables(factory)]
    outliving = {id(value): value for _, value in walk(reusable, "")}
    with ExitStack() as undo:
        for variable in variables:
            undo.callback(variable.set, variable.get())
        for _, value in walk([owner, *(variable.get() for variable in variables)], ""):
            _save(value, undo)
        for value in outliving.values():
            if isinstance(value, torch.Generator) or as_tensor(value) is not None:
                _save(value, undo)

        def cover(arguments: object) -> None:
            for _, value in walk(arguments, ""):
                if as_tensor(value) is None and outliving.pop(id(value), None) is not None:
                    _save(value, undo)

        yield cover


def _save(value: object, undo: ExitStack) -> None:
    if isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif (tensor := as_tensor(value)) is not None:
        undo.callback(_restore_tensor, tensor, tensor.data, kept(storage_bytes(tensor)))
    else:
        for container in _containers(value):
            undo.callback(_refill, container, copy.copy(container))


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
    if not equal(memory, saved):
        copy_into(memory, saved)

"""Records the calls of ops that have effects or keep their arguments, on either side."""

import collections
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from harness._torch.ops.interception import Args, Kwargs, without_modes
from harness._torch.ops.kernels import Run, around_kernels
from harness._torch.ops.library import Op, by_name, schema_of
from harness._torch.pytree import leaves_by_path
from harness._torch.tensors import is_plain
from harness.capture.state import State
from harness.graphs.canonical import display_op_name


class EffectLog:
    """What such ops were given, as values with paths, so that they are compared like any other."""

    def __init__(self, state: State, is_reference: bool) -> None:
        self._state, self._is_reference = state, is_reference
        self._counts = collections.Counter[Op]()
        self._given: dict[str, object] = {}
        self._kept: dict[str, tuple[weakref.ref[torch.UntypedStorage], Any, object]] = {}
        self._order: list[tuple[str, str]] = []

    def listening(self) -> AbstractContextManager[None]:
        return around_kernels({*self._state.effects, *self._state.retained_args}, self._around)

    def take_order(self) -> list[tuple[str, str]]:
        """The ops with effects that have been called since the last time."""
        order, self._order = self._order, []
        return order

    def values(self) -> Iterator[tuple[str, object]]:
        yield from self._given.items()
        for path, (held, (dtype, *layout), _) in self._kept.items():
            if (storage := held()) is not None:
                yield (
                    path,
                    torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout),
                )

    def _around(self, op: Op, run: Run, args: Args, kwargs: Kwargs) -> Any:
        state, name = self._state, display_op_name(op.name())
        self._counts[op] += 1
        if op in state.effects:
            self._order.append((name, words_of(args, kwargs)))
        for argument, value in by_name(op, args, kwargs).items():
            is_kept = argument in state.retained_args.get(op, ())
            is_given = op in state.effects and argument not in schema_of(op).mutated
            for place, leaf in leaves_by_path(value, argument).items():
                if not (isinstance(leaf, torch.Tensor) and is_plain(leaf)):
                    continue
                if is_given:
                    with without_modes():
                        path = f"{place} in call {self._counts[op]} of {name}"
                        self._given[path] = leaf.detach().clone()
                    state.given.add(path)
                    state.users[path] = op
                if is_kept:
                    # In eager it counts only while the kernel really holds on to it.
                    path = f"{place} as call {self._counts[op]} of {name} kept it"
                    layout = leaf.dtype, leaf.storage_offset(), leaf.shape, leaf.stride()
                    hold = None if self._is_reference else leaf.untyped_storage()
                    self._kept[path] = weakref.ref(leaf.untyped_storage()), layout, hold
                    state.users[path] = op
        return run(args, kwargs)


def words_of(args: Args, kwargs: Kwargs) -> str:
    return ", ".join(repr(x) for x in (*args, *kwargs.values()) if isinstance(x, str | int))

"""Holds the kernel calls of a compiled graph against its twin's: effects, order and copies."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, tensors_in
from harness._torch.ops.library import Op, coordinates, is_custom, schema_of
from harness.checkpoints.recording import Recording
from harness.checkpoints.trace import Trace
from harness.checks.side_effects import lost_effects
from harness.compare.leaves import address
from harness.engine.effect_log import words_of
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.watching.twin import Twin

_Argument = tuple[Op, str]


class KernelCalls:
    def __init__(self) -> None:
        self.callers: set[int] = set()  # The addresses of the program's arguments.
        self.compiled: list[tuple[Op, str]] = []  # In order, each with its strings and integers.
        self.returned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._elsewhere: dict[_Argument, int] = {}  # Bytes written outside the caller's memory.
        self._in_place: set[_Argument] = set()  # What eager writes where the caller has it.

    def see_compiled(self, call: Dispatched, result: Any) -> None:
        self.compiled.append((call.op, words_of(call.args, call.kwargs)))
        self.returned.update(each.untyped_storage() for each in tensors_in(result))
        for key, tensor in _written(call):
            if address(tensor) not in self.callers:
                size = tensor.untyped_storage().nbytes()
                self._elsewhere[key] = max(self._elsewhere.get(key, 0), size)

    def see_eager(self, call: Dispatched, twin: Twin) -> None:
        self._in_place.update(key for key, each in _written(call) if twin.is_argument(each))

    def copies(self) -> Iterator[tuple[str, int]]:
        for (op, name), size in self._elsewhere.items():
            if (op, name) in self._in_place and is_custom(op):
                yield f"`{name}` of {display_op_name(op.name())}", size

    def lost_effects(self, twin: Twin, is_whole: bool) -> Iterator[Finding]:
        bounds = twin.bounds
        schemas = {op: schema_of(op) for op, _ in bounds.kernels if is_custom(op)}
        idle = {
            op: True for op, each in schemas.items() if each.returns_nothing and not each.mutated
        }
        state = replace(bounds.state, effects=idle | bounds.state.effects)
        eager = [each for each in bounds.kernels if each[0] in state.effects]
        if is_whole:
            yield from lost_effects(eager, self.compiled, state)
        else:  # Eager had to stop, so its calls are only the first.
            called = {op for op, _ in self.compiled}
            yield from lost_effects([each for each in eager if each[0] not in called], [], state)

    def out_of_step(
        self, trace: Trace, recording: Recording, has_state: Callable[[Op], bool]
    ) -> list[Op]:
        """Returns the kernels with hidden state, if the two sides call them differently.

        A recorded result may then be of another state, and the twin has not the call's own.
        """
        eager = [each for each in trace.kernels if not coordinates(each[0])]
        theirs = [(each.op, each) for each in recording.calls if each.checkpoint.is_kernel]
        if eager == theirs or (recording.is_on and not self.compiled):
            return []
        ops = [op for op in dict.fromkeys(op for op, _ in eager) if has_state(op)]
        one, other = ([each for each in side if each[0] in ops] for side in (eager, theirs))
        return [] if one == other else ops


def _written(call: Dispatched) -> Iterator[tuple[_Argument, torch.Tensor]]:
    named = call.named
    for _, name in call.facts.mutated:
        yield from (((call.op, name), each) for each in tensors_in(named[name]))

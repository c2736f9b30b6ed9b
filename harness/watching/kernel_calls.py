"""Holds the kernel calls of a compiled graph against its twin's: effects, order and copies."""

import difflib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, tensors_in
from harness._torch.ops.library import Op, coordinates, has_registered_effect, is_custom, schema_of
from harness.capture.state import State
from harness.checkpoints.recording import RecordedCall, Recording
from harness.checkpoints.trace import Trace
from harness.checks.side_effects import lost_effects
from harness.compare.leaves import address
from harness.engine.effect_log import words_of
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.watching.real_contracts import RealContracts

_Argument = tuple[Op, str]


class KernelCalls:
    def __init__(self, contracts: RealContracts) -> None:
        self.contracts = contracts
        self.callers: set[int] = set()  # The addresses of the program's arguments.
        # These two are in order, each call with its strings and integers.
        self.compiled: list[tuple[Op, str]] = []
        self.eager: list[tuple[Op, str]] = []
        self.returned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._elsewhere: dict[_Argument, int] = {}  # Bytes written outside the caller's memory.
        self._in_place: set[_Argument] = set()  # What eager writes where the caller has it.

    def see_compiled(self, call: Dispatched) -> Callable[[Any, RecordedCall | None], None]:
        self.compiled.append((call.op, words_of(call.args, call.kwargs)))
        for key, tensor in _written(call):
            if address(tensor) not in self.callers:
                size = tensor.untyped_storage().nbytes()
                self._elsewhere[key] = max(self._elsewhere.get(key, 0), size)
        examine = self.contracts.see(call) if is_custom(call.op) else None

        def finish(result: Any, recorded: RecordedCall | None) -> None:
            if examine:
                examine(result, recorded)
            self.returned.update(each.untyped_storage() for each in tensors_in(result))

        return finish

    def see_eager(self, call: Dispatched, arguments: set[int]) -> None:
        """`arguments` are the addresses of the twin's."""
        self.eager.append((call.op, words_of(call.args, call.kwargs)))
        self._in_place.update(key for key, each in _written(call) if address(each) in arguments)

    def has_run(self, op: Op) -> bool:
        return any(op is each for each, _ in self.compiled)

    def copies(self) -> Iterator[tuple[str, int]]:
        for (op, name), size in self._elsewhere.items():
            if (op, name) in self._in_place and is_custom(op):
                yield f"`{name}` of {display_op_name(op.name())}", size

    def lost_effects(self, is_whole: bool) -> Iterator[Finding]:
        ops = {op for op, _ in self.eager if is_custom(op)}
        state = State(effects={op: True for op in ops if is_idle(op) or has_registered_effect(op)})
        eager = [each for each in self.eager if each[0] in state.effects]
        if is_whole:
            yield from lost_effects(eager, self.compiled, state)
        else:  # Eager had to stop, so its calls are only the first.
            yield from lost_effects([x for x in eager if not self.has_run(x[0])], [], state)

    def out_of_step(
        self, trace: Trace, recording: Recording, has_state: Callable[[Op], bool]
    ) -> list[Op]:
        """Returns the kernels with hidden state, if the two sides call them differently.

        A recorded result may then be of another state than eager's call would have met.
        """
        eager = [each for each in trace.kernels if not coordinates(each[0])]
        theirs = [(each.op, each) for each in recording.calls if each.checkpoint.is_kernel]
        own = dict.fromkeys(op for op, _ in eager)
        theirs = [each for each in theirs if each[0] in own]
        moved = {
            op
            for tag, a, b, c, d in difflib.SequenceMatcher(None, eager, theirs, False).get_opcodes()
            for op, _ in (eager[a:b] + theirs[c:d] if tag != "equal" else ())
        }
        if not self.compiled or not any(map(has_state, moved)):
            return []
        ops = list(filter(has_state, own))
        one, other = ([each for each in side if each[0] in ops] for side in (eager, theirs))
        return [] if one == other else ops


def is_idle(op: Op) -> bool:
    """Returns whether the op gives its caller nothing, and so is called for its effect alone."""
    return schema_of(op).returns_nothing and not schema_of(op).mutated


def _written(call: Dispatched) -> Iterator[tuple[_Argument, torch.Tensor]]:
    named = call.named
    for _, name in call.facts.mutated:
        yield from (((call.op, name), each) for each in tensors_in(named[name]))

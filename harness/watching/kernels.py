"""What a watch learns of a program's kernels by running them outside its process."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from harness._torch.distributed.functional import may_communicate
from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.library import Op, by_name, is_custom
from harness._torch.pytree import leaves_by_path
from harness.capture.frozen_call import FrozenCall
from harness.capture.op_calls import Detail, OpCalls
from harness.checkpoints.replaying import overwrite
from harness.checks.contracts import rules
from harness.execute.confined import ConfinedExecutor
from harness.execute.trials import Trial, run_trial
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.model.raising import UserCodeError
from harness.watching import kernel_trials
from harness.watching.refusals import HiddenStateError

_T = TypeVar("_T")
LARGEST_CALL = 1 << 28  # Bytes. Its arguments are copied several times over.
_LARGEST_EXAMPLE = 1 << 24
_MOST_EXAMINED = 8  # Distinct calls of one op.
_TIMEOUT = 120  # Seconds.
_COMMUNICATES = "the program has a process group, so the kernel may communicate"


@functools.cache
def _executor() -> ConfinedExecutor:
    return ConfinedExecutor()


class Kernels:
    def __init__(self, folder: Path, while_waiting: Callable[[], None]) -> None:
        self._folder, self._while_waiting = folder, while_waiting
        self.seen_calls: set[str] = set()  # The keys of those whose real call has been examined.
        self._examined = Counter[Op]()
        self._problems: dict[Op, str] = {}  # Why a kernel does not run in another process.
        self._examples: dict[Op, FrozenCall] = {}
        self._has_state: dict[Op, bool] = {}
        self._broken: set[object] = set()

    def _run(self, task: Callable[[FrozenCall], Outcome[_T]], call: FrozenCall) -> Outcome[_T]:
        executor = _executor()
        executor.folder, executor.while_waiting = self._folder, self._while_waiting
        trial = Trial(functools.partial(task, replace(call, grads=())))
        outcome = run_trial(trial, executor, _TIMEOUT)
        if {each.code for each in outcome.findings} & rules.CORRUPTING:
            executor.close()
        return outcome

    def rest(self) -> None:
        _executor().rest()

    def why_not_examined(self, op: Op) -> str:
        """Returns why a new call of the op is examined only as it was really made, if it is."""
        return _COMMUNICATES if may_communicate() else self._problems.get(op, "")

    def wants_more_of(self, op: Op) -> bool:
        self._examined[op] += 1
        return self._examined[op] <= _MOST_EXAMINED

    def examine(self, calls: Sequence[FrozenCall]) -> Outcome:
        found = Outcome()
        for call in calls:
            if not self.why_not_examined(op := call.overload):
                found.add(outcome := self._run(kernel_trials.contract_of, call))
                if outcome.reason:
                    self._problems[op] = outcome.reason.removesuffix(".")
            if why := self.why_not_examined(op):
                found.unchecked.append(rules.only_as_called(op.name(), why))
        return found

    def new_among(self, breaches: Sequence[Finding]) -> list[Finding]:
        new = [each for each in rules.distinct(breaches) if each.identity not in self._broken]
        self._broken.update(each.identity for each in new)
        return new

    def keep_example(self, call: Dispatched, most_bytes: int = _LARGEST_EXAMPLE) -> None:
        is_wanted = call.op not in self._examples and call.op not in self._has_state
        if is_wanted and (frozen := freeze_call(call, most_bytes)):
            self._examples[call.op] = frozen

    def has_state(self, op: Op) -> bool:
        """Returns whether the kernel may use more than its arguments. If in doubt, it may."""
        if not is_custom(op):
            return False
        if call := self._examples.pop(op, None):
            self._has_state[op] = (
                op in self._problems or not self._run(kernel_trials.is_pure, call).value
            )
        return self._has_state.get(op, True)

    def may_run_elsewhere(self, op: Op) -> bool:
        return not (may_communicate() and is_custom(op)) and not self.has_state(op)

    def run_elsewhere(self, call: Dispatched) -> Any:
        """Makes the call in another process, and its writes here."""
        frozen = freeze_call(call, LARGEST_CALL)
        outcome = self._run(kernel_trials.result_of, frozen) if frozen else Outcome()
        if outcome.status is Status.REFUSED:
            raise UserCodeError(RuntimeError(outcome.reason))
        if not outcome.value:
            raise HiddenStateError(display_op_name(call.op.name()))
        result, written = outcome.value
        for name, value in by_name(call.op, call.args, call.kwargs).items():
            for path, tensor in leaves_by_path(value, name).items():
                if path in written and isinstance(tensor, torch.Tensor):
                    overwrite(tensor, written[path])
        return result


def freeze_call(call: Dispatched, most_bytes: int) -> FrozenCall | None:
    return OpCalls(Detail.LAYOUT, most_bytes=most_bytes).freeze(call.op, call.args, call.kwargs)

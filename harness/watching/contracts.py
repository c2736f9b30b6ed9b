"""The contracts of the ops that a watched program calls, once for each distinct call."""

import functools
from dataclasses import replace

import torch

from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.library import coordinates
from harness._torch.pytree import tree_leaves
from harness._torch.tensors import is_plain
from harness.capture.frozen_call import CannotFreezeError, FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.examining import examine
from harness.execute.trials import Trial, run_trials
from harness.graphs.canonical import display_op_name
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked


class ContractChecker:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._broken: set[object] = set()
        self._pending: dict[int, FrozenCall] = {}
        self._unchecked: list[Unchecked] = []

    def see(self, made: Dispatched) -> None:
        key = hash((made.op, *map(_mark, tree_leaves([made.args, made.kwargs]))))
        if key in self._seen or key in self._pending or coordinates(made.op):
            return
        try:
            self._pending[key] = replace(FrozenCall.of(made.op, made.args, made.kwargs), grads=())
        except CannotFreezeError as error:
            self._unchecked.append(_not_checked(display_op_name(made.op.name()), error))

    def forget(self) -> None:
        """Drops the calls of a run that had to stop, of which one has an effect."""
        self._pending.clear()

    def check(self) -> Outcome:
        """Examines the new calls in another process, where kernels cannot touch the program."""
        calls, found = list(self._pending.values()), Outcome([], self._unchecked)
        self._seen.update(self._pending)
        self._pending, self._unchecked = {}, []
        outcomes = run_trials([Trial(functools.partial(_examine, call)) for call in calls])
        for call, outcome in zip(calls, outcomes, strict=True):
            found.add(outcome)
            if outcome.reason:
                found.unchecked.append(_not_checked(call.name, outcome.reason))
        new = [x for x in rules.distinct(found.findings) if x.identity not in self._broken]
        self._broken.update(each.identity for each in new)
        return Outcome(new, found.unchecked)


def _examine(call: FrozenCall) -> Outcome:
    try:
        with torch.compiler.set_stance("force_eager"):
            return Outcome(examine(call))
    except UserCodeError as error:
        return Outcome.refused(error)


def _not_checked(op: str, why: object) -> Unchecked:
    return Unchecked("contract", f"The contract of {op} was not checked in some calls: {why}.")


def _mark(value: object) -> object:
    if isinstance(value, torch.Tensor) and is_plain(value):
        return value.dtype, value.device, value.shape, value.stride(), not value.storage_offset()
    return value if isinstance(value, int | str | torch.dtype | None) else type(value)

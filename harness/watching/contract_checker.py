"""The contracts of the ops that a watched program calls, once for each distinct call."""

import functools
from dataclasses import replace

import torch

from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.library import coordinates
from harness.capture.frozen_call import FrozenCall
from harness.capture.op_calls import Detail, OpCalls
from harness.checks.contracts import rules
from harness.checks.contracts.examining import examine
from harness.execute.trials import Trial, run_trials
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError


class ContractChecker:
    def __init__(self) -> None:
        self._calls = OpCalls(Detail.LAYOUT)
        self._broken: set[object] = set()

    def see(self, made: Dispatched) -> None:
        if not coordinates(made.op):
            self._calls.see(made.op, made.args, made.kwargs)

    def forget(self) -> None:
        """Drops the calls of a run that had to stop, of which one has an effect."""
        self._calls.calls.clear()

    def check(self) -> Outcome:
        """Examines the new calls in another process, where kernels cannot touch the program."""
        calls = [replace(each, grads=()) for each in self._calls.take()]
        found = Outcome([], [rules.not_examined(*each) for each in self._calls.left_out.items()])
        self._calls.left_out.clear()
        outcomes = run_trials([Trial(functools.partial(_examine, call)) for call in calls])
        for call, outcome in zip(calls, outcomes, strict=True):
            found.add(outcome)
            if outcome.reason:
                found.unchecked.append(rules.not_examined(call.op.name(), outcome.reason))
        new = [x for x in rules.distinct(found.findings) if x.identity not in self._broken]
        self._broken.update(each.identity for each in new)
        return Outcome(new, found.unchecked)


def _examine(call: FrozenCall) -> Outcome:
    try:
        with torch.compiler.set_stance("force_eager"):
            return Outcome(examine(call))
    except UserCodeError as error:
        return Outcome.refused(error)

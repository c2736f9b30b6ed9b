"""The contracts of the ops that a watched program calls, once for each distinct call."""

import functools
from dataclasses import replace

import torch

from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.library import Op, coordinates, has_registered_effect
from harness.capture.following import profiling
from harness.capture.frozen_call import FrozenCall
from harness.capture.op_calls import Detail, OpCalls
from harness.checkpoints.replaying import run_as_it_is
from harness.checks.contracts import rules
from harness.checks.contracts.examining import examine
from harness.execute.trials import Trial, run_trial, run_trials
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError, users_code
from harness.watching.bounds import CannotCheckError, TwinBounds, refuse_output

_LARGEST_CALL = 1 << 28  # Bytes. Its arguments are copied several times over.
_LARGEST_EXAMPLE = 1 << 24


class ContractChecker:
    def __init__(self) -> None:
        self._calls = OpCalls(Detail.LAYOUT, most_bytes=_LARGEST_CALL)
        self._examples: dict[object, FrozenCall] = {}  # By op.
        self._has_state: dict[object, bool] = {}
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
        for call in (each for each in calls if each.nbytes <= _LARGEST_EXAMPLE):
            self._examples.setdefault(call.op, call)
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

    def has_state(self, op: Op) -> bool:
        """Returns whether the kernel may reach more than its arguments, as a subprocess finds."""
        if op not in self._has_state and (call := self._examples.get(op)):
            is_pure = run_trial(Trial(functools.partial(_is_pure, call))).value
            self._has_state[op] = not is_pure
        return self._has_state.get(op, True)


def _is_pure(call: FrozenCall) -> Outcome[bool]:
    def spend(nbytes: int) -> None:
        if nbytes > _LARGEST_EXAMPLE:
            raise CannotCheckError("memory", "it reaches a large tensor")

    bounds, tensors = TwinBounds(True, spend, lambda call: None), call.tensors()
    args, kwargs = call.bind(tensors)
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            bounds.finding(tensors.values(), run_as_it_is),
            users_code(),
        ):
            call.op(*args, **kwargs)
    except (UserCodeError, CannotCheckError):
        return Outcome(value=False)
    return Outcome(value=not (bounds.has_found_state or has_registered_effect(call.overload)))


def _examine(call: FrozenCall) -> Outcome:
    """An effect on the world outside would happen from another process too."""
    if has_registered_effect(call.overload):
        return Outcome.not_checked("it has an ordered effect")
    args, kwargs = call.bind(call.tensors())
    try:
        with torch.compiler.set_stance("force_eager"):
            with profiling(refuse_output), users_code():
                call.op(*args, **kwargs)
            return Outcome(examine(call))
    except CannotCheckError as error:
        return Outcome.not_checked(str(error))
    except UserCodeError as error:
        return Outcome.refused(error)

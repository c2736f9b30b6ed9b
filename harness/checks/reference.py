"""`reference=`: holds a case's eager run, or one call of an op, against a plain implementation."""

import functools
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness._torch.pytree import tree_map
from harness._torch.tensors import detached
from harness.capture.captured import owner_of
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts.rules import REFERENCE
from harness.checks.judge import judge
from harness.checks.made_up import MadeUp
from harness.checks.policies import SAME_VALUES, Policy
from harness.compare.elements import BIAS
from harness.compare.memory import equal
from harness.compare.snapshot import AS_PASSED, GRADIENT, Call
from harness.compare.tolerance import Tolerance
from harness.engine.cell import Cell
from harness.engine.play import PlayError, Wrap
from harness.engine.target import Target
from harness.model.errors import show_frames
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_cell import EagerCell
from harness.subjects.eager_op_call import EagerOpCall
from harness.subjects.subject import Replaceable, Subject
from harness.system.origins import Origin, frames_of
from harness.variants.dtypes import in_dtype

_REMEDY = (
    "This is in eager, so the compiler has no part in it. If the difference is meant, as in an "
    "approximation, give a tolerance=."
)


class ReferenceRaisedError(UserCodeError):
    @property
    def finding(self) -> Finding:
        where = show_frames(frames_of(self.error, Origin.TORCH)[-1:])
        headline = f"The reference raised, so nothing was held against it: {self}"
        return Finding(REFERENCE, "raised", headline, where, at_fault="case", observed=str(self))


def check_op_reference(
    call: FrozenCall, reference: Target, tolerance: Tolerance, made_up: MadeUp | None = None
) -> Outcome[tuple[Call, Call]]:
    """Holds the call against the reference, and gives what each left, the reference first.

    Raises UserCodeError, or ReferenceRaisedError.
    """
    own = EagerOpCall(call, "op", arguments=list(call.views))
    plain = _that_runs(own, lambda _: reference)

    @functools.cache
    def wider() -> list[Call]:
        found: list[Call] = []
        with suppress(UserCodeError):
            for seed in (None, 0, 1):
                wide = EagerOpCall(
                    in_dtype(call, torch.float64, seed), "", arguments=list(call.views)
                )
                found += wide.with_function(lambda _: reference, "").with_roots([roots]).calls
        return found

    roots = plain.calls[0].roots
    own = own if set(own.calls[0].roots) == set(roots) or not roots else own.with_roots([roots])
    sides = plain.calls[0], own.calls[0]
    policy = replace(SAME_VALUES, autocast=call.autocast_dtype, wider=wider)
    if made_up:
        policy = replace(policy, skipped=made_up.skipped(*sides, wider, tolerance))
        if made_up.may_cast:
            policy = replace(policy, autocast=policy.autocast or torch.float32)
    outcome = _check_reference(call.name, own, plain, policy, tolerance)
    found = [
        replace(each, details=[*each.details, f"call: {call}"], op=call.name)
        for each in outcome.findings
    ]
    return Outcome(found, outcome.unchecked, value=sides)


def check_case_reference(cell: Cell, reference: Target) -> Outcome:
    try:
        eager = cell.play_eager()
    except PlayError:
        return Outcome()  # Each mode says so.
    reach = _Reach(reference, set(eager.inputs.order))
    policy = replace(SAME_VALUES, wanted=reach.is_wanted, autocast=cell.spec.autocast)
    own = EagerCell(cell, eager, "case")
    try:
        plain = _that_runs(own, reach.wrap)
        outcome = _check_reference(cell.name, own, plain, policy, cell.spec.tolerance)
    except ReferenceRaisedError as error:
        return Outcome([error.finding])
    except UserCodeError as error:
        text = f"{cell.name} was not compared, since it raises while it is watched: {error}"
        return Outcome([], [Unchecked(REFERENCE, text)])
    if unreached := list(reach.unreached):
        more = f" and {len(unreached) - 1} more" if unreached[1:] else ""
        text = f"The reference does not reach `{unreached[0]}`{more}, which it is not passed."
        outcome.unchecked.append(Unchecked(REFERENCE, text))
    return outcome


def _check_reference(
    name: str, own: Replaceable, plain: Subject, policy: Policy, tolerance: Tolerance
) -> Outcome:
    """Compares what the reference can give."""
    listed, wanted = [], policy.wanted
    if any(x.roots for x in own.calls) and not any(x.roots for x in plain.calls):
        text = f"The reference has no gradients, so those of {name} were not held against it."
        listed.append(Unchecked(REFERENCE, text))
        policy = replace(policy, wanted=lambda x, *calls: GRADIENT not in x and wanted(x, *calls))
    elif any(set(x.roots) - set(y.roots) for x, y in zip(own.calls, plain.calls, strict=True)):
        own = own.with_roots([each.roots for each in plain.calls])
    outcome = judge(plain, own, policy, tolerance)
    if policy.skipped:  # The elements that are left are no fair sample.
        outcome.findings = [each for each in outcome.findings if each.code != BIAS]
    if outcome.findings and _draws(own) and _draws(plain):
        why = "Both it and the reference draw random numbers, in ways that need not match"
        return Outcome([], [Unchecked(REFERENCE, f"{name} was not compared. {why}.")])
    found = [
        Finding(
            REFERENCE,
            REFERENCE,
            f"{name}{own.label(each.call)} does not agree with its reference: {each.headline}",
            each.details,
            _REMEDY,
            "op",
            each.subject,
            bounds=(0, 0) if each.code == BIAS else each.bounds,
        )
        for each in outcome.findings
    ]
    return Outcome(found, outcome.unchecked + listed)


def _that_runs(own: Replaceable, wrap: Wrap) -> Replaceable:
    """Returns the reference's calls. If it goes through NumPy, it gets detached tensors."""

    def without_history(function: Target) -> Target:
        return lambda *args, **kwargs: function(
            *tree_map(detached, args), **tree_map(detached, kwargs)
        )

    plain = own.with_function(wrap, "reference").with_roots([each.roots for each in own.calls])
    for each in (plain, plain.with_function(without_history, plain.name)):
        try:
            _ = each.calls
        except UserCodeError as stop:
            error = stop.error
        else:
            return each
    raise ReferenceRaisedError(error)


def _draws(subject: Subject) -> bool:
    return any(call.has_drawn for call in subject.calls)


@dataclass
class _Reach:
    """What a case's reference is passed, and so can be expected to write."""

    reference: Target
    passed: set[str]
    unreached: dict[str, None] = field(default_factory=dict)

    def wrap(self, function: Target) -> Target:
        owner = {"self": owner_of(function)} if _takes_self(self.reference) else {}

        def in_its_place(*args: Any, **kwargs: Any) -> Any:
            self.passed.update(owner, kwargs)
            return self.reference(*owner.values(), *args, **kwargs)

        return in_its_place

    def is_wanted(self, path: str, expected: Call, actual: Call) -> bool:
        is_result = path in expected.outputs or path in actual.outputs
        if is_result and GRADIENT not in path:
            return True
        if not actual.after.view(path) or path in actual.hidden or path.endswith(AS_PASSED):
            return False
        if not (is_result or actual.before.leaves):  # A backward pass, of which gradients count.
            return False
        is_passed = any(re.match(rf"{re.escape(name)}(?!\w)", path) for name in self.passed)
        if is_passed or not _is_untouched(path, expected):
            return True
        if not _is_untouched(path, actual):
            self.unreached[path] = None
        return False


def _takes_self(reference: Target) -> bool:
    return inspect.isfunction(reference) and [*inspect.signature(reference).parameters][:1] == [
        "self"
    ]


def _is_untouched(path: str, call: Call) -> bool:
    now, before = call.after.numbers(path), call.numbers_before(path)
    if now is None:
        return True
    return not now.count_nonzero() if before is None else equal(now, before)

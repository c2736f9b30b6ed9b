"""`reference=`: holds a case's eager run against a plain implementation."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.ops.dispatching import EveryOp
from harness._torch.pytree import leaves_by_path, tree_flatten, tree_map, tree_unflatten
from harness.capture.captured import owner_of
from harness.checks.contracts.rules import REFERENCE, Contracts
from harness.compare.agreement import Agreement, Disagreement, Side
from harness.compare.memory import equal
from harness.compare.snapshot import AS_PASSED, GRADIENT, Call
from harness.engine.cell import Cell
from harness.engine.play import Observation, PlayError
from harness.engine.target import Target
from harness.model.errors import first_line, show_frames
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked
from harness.system.origins import Origin, frames_of

DRAWS = "Both it and the reference draw random numbers, in ways that need not match"
_REMEDY = (
    "This is in eager, so the compiler has no part in it. If the difference is meant, as in an "
    "approximation, give a tolerance=."
)


def difference(name: str, found: Disagreement, *more: str, op: str = "") -> Finding:
    headline, details = (
        f"{name} does not agree with its reference: {found}",
        [*found.details, *more],
    )
    return Finding(REFERENCE, REFERENCE, headline, details, _REMEDY, "op", found.path, op=op)


def reference_raised(error: BaseException) -> Finding:
    where, said = show_frames(frames_of(error, Origin.TORCH)[-1:]), first_line(error)
    headline = f"The reference raised, so nothing was held against it: {said}"
    return Finding(REFERENCE, "raised", headline, where, at_fault="case", observed=said)


def no_gradients(name: str) -> Unchecked:
    text = f"The reference has no gradients, so those of {name} were not held against it."
    return Unchecked(REFERENCE, text)


def check_reference(cell: Cell, reference: Target) -> Contracts:
    try:
        eager = cell.play_eager()
    except PlayError:
        return Contracts()  # Each mode says so.
    for is_detached in (
        False,
        True,
    ):  # One that goes through NumPy takes no tensors with a history.
        try:
            return _Comparison(cell, reference, eager, is_detached).run()
        except PlayError as stop:
            error = stop.error
    return Contracts([reference_raised(error)])


@dataclass
class _Comparison:
    cell: Cell
    reference: Target
    eager: Observation
    is_detached: bool
    _passed: set[str] = field(default_factory=set)  # The names of what the reference is given.
    _unreached: list[str] = field(default_factory=list)

    def run(self) -> Contracts:
        cell, spec = self.cell, self.cell.spec
        sides = self._side("reference", self._wrap), self._side("case", lambda plain: plain)
        agreement = Agreement(*sides, spec.tolerance, self._is_wanted, spec.autocast)
        with cell.consensus.voting_on(*(each.reruns for each in sides)):
            found, listed = list(agreement.disagreements()), agreement.unchecked
        if found and all(_draws(side.calls) for side in sides):
            return Contracts([], [Unchecked(REFERENCE, f"{cell.name} was not compared. {DRAWS}.")])
        if any(each.roots for each in self.eager.calls) and not self._has_gradients(sides[0]):
            found = [each for each in found if GRADIENT not in each.path]
            listed.append(no_gradients(cell.name))
        elif unreached := list(dict.fromkeys(self._unreached)):
            more = f" and {len(unreached) - 1} more" * (len(unreached) > 1)
            text = f"The reference does not reach `{unreached[0]}`{more}, which it is not passed."
            listed.append(Unchecked(REFERENCE, text))
        passes = [
            at for at, call in enumerate(self.eager.calls) for _ in range(1 + bool(call.backward))
        ]
        labels = (cell.scenario.label(passes[each.index]) for each in found)
        pairs = zip(labels, found, strict=True)
        return Contracts([difference(cell.name + label, each) for label, each in pairs], listed)

    def _has_gradients(self, side: Side) -> bool:
        return any(each.roots for each in side.calls)

    def _side(self, name: str, wrap: Callable[[Target], Target]) -> Side:
        def run(mode: EveryOp) -> Sequence[Call]:
            return self.cell.play_eager(None, wrap, reference=self.eager, under=lambda: mode).passes

        return Side(name, run, self.cell.consensus)

    def _wrap(self, function: Target) -> Target:
        owner = [owner_of(function)] if _takes_self(self.reference) else []
        calls = iter(self.eager.calls)
        self._passed.update(self.eager.inputs.order, ["self"] * len(owner))

        def in_its_place(*args: Any, **kwargs: Any) -> Any:
            self._passed.update(kwargs)
            if self.is_detached:
                args, kwargs = tree_map(_detached, (args, kwargs))
            return _with_roots(self.reference(*owner, *args, **kwargs), next(calls).roots)

        return in_its_place

    def _is_wanted(self, path: str, expected: Call, actual: Call) -> bool:
        is_result = path in expected.outputs or path in actual.outputs
        if is_result and GRADIENT not in path:
            return True
        if not actual.after.view(path) or path in actual.hidden or path.endswith(AS_PASSED):
            return False
        if not (is_result or actual.before.leaves):  # A backward pass, of which gradients count.
            return False
        is_passed = any(re.match(rf"{re.escape(name)}(?!\w)", path) for name in self._passed)
        if is_passed or not _is_untouched(path, expected):
            return True
        self._unreached += [path] * (not _is_untouched(path, actual))
        return False


def _takes_self(reference: Target) -> bool:
    return inspect.isfunction(reference) and [*inspect.signature(reference).parameters][:1] == [
        "self"
    ]


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _with_roots(result: object, roots: Collection[str]) -> object:
    """Detaches the results that the case gives no gradient, unless that is all of them."""
    named = leaves_by_path(result, "output")
    if not set(named) & set(roots):
        return result
    kept = [each if path in roots else _detached(each) for path, each in named.items()]
    return tree_unflatten(kept, tree_flatten(result)[1])


def _is_untouched(path: str, call: Call) -> bool:
    now, before = call.after.numbers(path), call.numbers_before(path)
    if now is None:
        return True
    return not now.count_nonzero() if before is None else equal(now, before)


def _draws(calls: Sequence[Call]) -> bool:
    return any(before != after for call in calls for before, after in call.generators.values())

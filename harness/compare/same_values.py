"""Compares two ways to compute one call's values. Layouts and sharing may differ."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from harness.compare.elements import ROUNDING, UNREPEATABLE, Difference, Elements
from harness.compare.memory import equal
from harness.compare.noise import Drift
from harness.compare.reruns import Reruns
from harness.compare.snapshot import GRADIENT, Call, Plain, View
from harness.compare.tolerance import Tolerance
from harness.compare.values import is_inexact, widened
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.unchecked import Unchecked

# A kernel's own rounding excuses an error of so many times the expected side's, or else of so many
# steps of float32. Rounding each op of a norm in half precision gives four times.
_TIMES_AS_WRONG, _STEPS_OF_FLOAT32 = 8, 256
# An error of so many times the right value means that this is zero, but for rounding.
_ONLY_ROUNDING, _ALL_CANCELLED = 1000, 0.95


class Side(NamedTuple):
    name: str  # For messages: "reference".
    call: Call
    reruns: Reruns | None  # Without them, a value that needs them is found `IN_DOUBT`.


@dataclass
class ValueComparison:
    """A difference passes within the tolerance, or within the rounding noise of either side.

    The actual side's noise counts only if its error is like the other's, or it would excuse itself.
    """

    expected: Side
    actual: Side
    tolerance: Tolerance
    autocast: torch.dtype | None = None  # With it, the sides may choose other dtypes.
    skipped: Mapping[str, torch.Tensor] = field(default_factory=dict)  # Elements, by path.
    # The expected side in a wider dtype, and then that on arguments which are off by a rounding.
    wider: Callable[[], Sequence[Call]] = tuple
    unchecked: list[Unchecked] = field(default_factory=list)

    def run(self, paths: Iterable[str]) -> Outcome:
        found: list[Finding] = []
        unlike: list[str] = []  # Below a container that differs, more would be noise.
        for path in paths:
            if not path.startswith(tuple(unlike)) and (each := self._difference(path)):
                unlike += [f"{path}[", f"{path}."]
                headline = f"`{path}` {each.text}"
                found.append(Finding("output", each.code, headline, each.details, subject=path))
        return Outcome(found, self.unchecked)

    def _difference(self, path: str) -> Difference | None:
        expected, actual = self.expected, self.actual
        one, other = (each.call.after.leaves.get(path, "missing") for each in (expected, actual))
        values = _values(expected.call, path), _values(actual.call, path)
        unlike = Difference(
            "unlike", f"is {_shown(one)} ({expected.name}), {_shown(other)} ({actual.name})"
        )
        if values[0] is None or values[1] is None:
            return None if one == other else unlike
        dtypes = values[0].dtype, values[1].dtype
        may_cast = self.autocast and is_inexact(dtypes[0]) == is_inexact(dtypes[1])
        if values[0].shape != values[1].shape or (dtypes[0] != dtypes[1] and not may_cast):
            return unlike
        if not values[0].numel():
            return None
        if path in self.skipped and self.skipped[path].all():
            return None
        found = self._elements(path, expected, values[0], values[1])
        if found is None or found.code == ROUNDING:
            return None
        if not actual.reruns:
            return found
        if found.code == UNREPEATABLE or path in actual.reruns.unrepeatable(actual.call):
            text = f"`{path}` has other values each time, so it was not held against the"
            self.unchecked.append(Unchecked("state", f"{text} {expected.name}."))
            return None
        if self._is_as_precise(path, values[0], values[1]):
            own = self._elements(path, actual, values[1], values[0])
            return found if own and own.code != ROUNDING else None
        return found

    def _elements(
        self, path: str, side: Side, own: torch.Tensor, other: torch.Tensor
    ) -> Difference | None:
        dtype = torch.float32 if isinstance(side.call.after.leaves[path], float) else own.dtype
        other = other.to(own.dtype)
        if equal(own, other):
            return None
        names = self.expected.name, self.actual.name
        context = side.call, side.reruns, self.unchecked, dtype, self.skipped.get(path)
        return Elements(path, own, other, None, *context, sides=names).judge(self.tolerance)

    def _is_as_precise(self, path: str, expected: torch.Tensor, actual: torch.Tensor) -> bool:
        if not is_inexact(actual.dtype):
            return True
        wide = (each.after.numbers(path) for each in self.wider())
        right, *near = [x for x in wide if x is not None and x.shape == expected.shape] or [
            expected
        ]
        views = self.actual.call.after.views.values()
        dtypes = [self.autocast or actual.dtype, *(each.dtype for each in views)]
        step = max(torch.finfo(each).eps for each in dtypes if is_inexact(each))
        assert self.expected.reruns
        spread = next(self.expected.reruns.stages(self.expected.call)).spreads.get(path)
        errors = [step / 2, *(Drift.of(right, x, None).distance for x in (expected, *near))]
        errors += [each.distance for each in spread.drifts] if spread else []
        least = _STEPS_OF_FLOAT32 * min(step, torch.finfo(torch.float32).eps)
        error = Drift.of(right, actual, None).distance
        limit = max(_TIMES_AS_WRONG * max(errors), least)
        if not path.endswith(GRADIENT):
            return error <= limit or error > _ONLY_ROUNDING
        # Its terms often cancel, as in a norm. They are as large as the cotangent, which is near 1.
        size = float(widened(right).abs().nan_to_num(0, 0).square().mean().sqrt())
        return error * min(size, 1) <= limit or error > _ALL_CANCELLED


def _values(call: Call, path: str) -> torch.Tensor | None:
    numbers, view = call.after.numbers(path), call.after.view(path)
    return call.after.bytes(view) if numbers is None and view else numbers


def _shown(leaf: View | Plain) -> str:
    if isinstance(leaf, View):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return str(leaf)

"""Holds two ways to compute the same values against each other. Layouts and sharing may differ."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.compare.elements import ROUNDING, UNREPEATABLE, Difference, Elements
from harness.compare.memory import equal
from harness.compare.noise import Drift
from harness.compare.reruns import Reruns
from harness.compare.snapshot import Call, Plain, View
from harness.compare.tolerance import Tolerance
from harness.compare.values import is_inexact, widened
from harness.model.consensus import ALONE, Consensus
from harness.model.unchecked import Unchecked

# In steps of the call's coarsest dtype. A kernel whose own rounding does more is less precise than
# its dtypes say.
_MOST_OWN_NOISE = 256


@dataclass
class Side:
    name: str  # For messages: "reference".
    run: Callable[[EveryOp], Sequence[Call]]  # Makes the calls under the mode.
    consensus: Consensus = ALONE

    @cached_property
    def calls(self) -> Sequence[Call]:
        return self.run(EveryOp(fill=fill_with_zeros))

    @cached_property
    def reruns(self) -> Reruns:
        return Reruns(self.calls, self.run, self.consensus)


@dataclass(frozen=True)
class Disagreement:
    path: str
    text: str  # It follows the path.
    details: Sequence[str] = ()
    index: int = 0  # In the sides' calls.

    def __str__(self) -> str:
        return f"`{self.path}` {self.text}"


@dataclass
class Agreement:
    """A difference passes within the tolerance, or within the rounding noise of either side."""

    expected: Side
    actual: Side
    tolerance: Tolerance
    wanted: Callable[[str, Call, Call], bool] = lambda path, expected, actual: True
    autocast: torch.dtype | None = None  # With it, the sides may choose other floating dtypes.
    skips_overflow: bool = False  # Whether to leave out what is not finite in `expected`.
    unchecked: list[Unchecked] = field(default_factory=list)

    def disagreements(self) -> Iterator[Disagreement]:
        reported = set[str]()
        for index, pair in enumerate(zip(self.expected.calls, self.actual.calls, strict=False)):
            one, other = pair
            for path in {**one.after.leaves, **other.after.leaves}:
                is_new = not any(path == x or path.startswith((f"{x}[", f"{x}.")) for x in reported)
                if is_new and self.wanted(path, *pair) and (found := self._judge(path, *pair)):
                    reported.add(path)
                    yield Disagreement(path, found.text, found.details, index)

    def _judge(self, path: str, expected: Call, actual: Call) -> Difference | None:
        one, other = (each.after.leaves.get(path, "missing") for each in (expected, actual))
        values = _values(expected, path), _values(actual, path)
        names = self.expected.name, self.actual.name
        unlike = Difference(
            "unlike", f"is {_shown(one)} ({names[0]}), {_shown(other)} ({names[1]})"
        )
        if values[0] is None or values[1] is None:
            return None if one == other else unlike
        dtypes = values[0].dtype, values[1].dtype
        may_cast = self.autocast and all(map(is_inexact, dtypes))
        if values[0].shape != values[1].shape or (dtypes[0] != dtypes[1] and not may_cast):
            return unlike
        if not values[0].numel():
            return None
        found = self._elements(path, self.expected, expected, values[0], values[1])
        if found is None or found.code == ROUNDING:
            return None
        if found.code == UNREPEATABLE or path in self.actual.reruns.unrepeatable(actual):
            text = (
                f"`{path}` has other values each time, so it was not held against the {names[0]}."
            )
            self.unchecked.append(Unchecked("state", text))
            return None
        if self._is_near(actual, values[0], values[1]):
            own = self._elements(path, self.actual, actual, values[1], values[0])
            return found if own and own.code != ROUNDING else None
        return found

    def _elements(
        self, path: str, side: Side, call: Call, own: torch.Tensor, other: torch.Tensor
    ) -> Difference | None:
        dtype = torch.float32 if isinstance(call.after.leaves[path], float) else own.dtype
        other = other.to(own.dtype)
        if equal(own, other):
            return None
        expected = own if side is self.expected else other
        skipped = ~widened(expected).isfinite() if self.skips_overflow else None
        names = self.expected.name, self.actual.name
        context = call, side.reruns, self.unchecked, dtype, skipped
        return Elements(path, own, other, None, *context, sides=names).judge(self.tolerance)

    def _is_near(self, call: Call, expected: torch.Tensor, actual: torch.Tensor) -> bool:
        if not is_inexact(actual.dtype):
            return True
        dtypes = [self.autocast or actual.dtype, *(x.dtype for x in call.after.views.values())]
        step = max(torch.finfo(each).eps for each in dtypes if is_inexact(each))
        return Drift.of(expected, actual, None).distance <= _MOST_OWN_NOISE * step


def _values(call: Call, path: str) -> torch.Tensor | None:
    numbers, view = call.after.numbers(path), call.after.view(path)
    return call.after.bytes(view) if numbers is None and view else numbers


def _shown(leaf: View | Plain) -> str:
    if isinstance(leaf, View):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return str(leaf)

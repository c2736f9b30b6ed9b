"""What counts when an op is held against its reference in a call that an audit has made up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from harness.compare.constants import few_steps
from harness.compare.snapshot import GRADIENT, Call
from harness.compare.tolerance import Tolerance
from harness.compare.values import differing, is_inexact, widened

# By the bytes of the call's coarsest dtype. These are shares of an element plus the mean size.
_GROSS = {1: 0.25, 2: 0.1, 4: 0.02, 8: 0.02}
_SLIGHT = {1: 0.0, 2: 2.0**-10, 4: 5e-4, 8: 1e-13}
_SENTINEL = 1e20  # Beyond it, a number stands for an infinity.


@dataclass(frozen=True)
class MadeUp:
    """The given call shows how precise a kernel is. A variant shows whether it goes wrong."""

    is_far: bool = False  # Its values or sizes are so far from the given that precision may suffer.
    has_ties: bool = False
    may_cast: bool = False  # Whether the sides may promote its dtypes in other ways.

    def skipped(
        self,
        expected: Call,
        actual: Call,
        wider: Callable[[], Sequence[Call]],
        tolerance: Tolerance,
    ) -> dict[str, torch.Tensor]:
        """Returns, by path, the elements that agree or in which the reference is no guide."""
        pairs = {
            path: (one, other)
            for path in expected.after.views
            if (one := expected.after.numbers(path)) is not None
            and (other := actual.after.numbers(path)) is not None
            and one.shape == other.shape
        }
        dtypes = [x.dtype for pair in pairs.values() for x in pair if is_inexact(x.dtype)]
        width = min((x.to_real().itemsize for x in dtypes if x.itemsize > 1), default=4)
        masks = {}
        # A cast of NaN to an integer gives anything.
        is_finite = all(widened(x).isfinite().all() for x, _ in pairs.values())
        has_no_slope = not all(
            widened(pairs[x][0]).isfinite().all() for x in expected.roots if x in pairs
        )
        for path, (one, other) in pairs.items():
            if is_inexact(one.dtype):
                rtol, atol = self._bounds(path, one, width, tolerance)
                is_free = self._unruled(path, one, other)
                is_free |= self.is_far and has_no_slope and path.endswith(GRADIENT)
            else:
                is_rounded = self.is_far and dtypes and one.dtype in (torch.int8, torch.uint8)
                rtol, atol = 0, int(bool(is_rounded))
                is_free = torch.full_like(
                    one, self.has_ties and not (is_rounded and is_finite), dtype=torch.bool
                )
            masks[path] = ~differing(one, other, rtol, atol) | is_free
            for wide in wider() if self.is_far and not masks[path].all() else ():
                if (right := wide.after.numbers(path)) is not None and right.shape == one.shape:
                    masks[path] |= differing(right, one, rtol / 4, atol / 4)
        return masks

    def _unruled(self, path: str, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """Where the reference has no number, a kernel may do as it likes, but not lose a mask."""
        one, other = widened(one), widened(other)
        is_number = one.abs() < (_SENTINEL if self.is_far else math.inf)
        if path.endswith(GRADIENT):
            return ~is_number | (other.isfinite() & self.has_ties)
        return ~(is_number | ((one == -math.inf) & other.isnan()))

    def _bounds(
        self, path: str, values: torch.Tensor, width: int, tolerance: Tolerance
    ) -> tuple[float, float]:
        sizes = widened(values).abs()
        mean = float(sizes[sizes < _SENTINEL].mean().nan_to_num(0))
        rtol = (_GROSS if self.is_far else _SLIGHT)[min(width, values.dtype.to_real().itemsize)]
        if not self.is_far:
            return rtol, rtol * mean
        # A function of numbers near one, such as a cotangent, errs by steps of one.
        dtype = values.dtype if path.endswith(GRADIENT) else torch.float32
        atol = max(rtol * mean, few_steps(dtype)[0])
        if tolerance.covers(path, values.dtype):
            own = tolerance.bounds(path, values)
            return max(rtol, own[0]), max(atol, own[1] * max(mean, 1))
        return rtol, atol

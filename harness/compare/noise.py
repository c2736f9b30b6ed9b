"""How far rounding moves each element of a result, and whether a difference goes beyond that."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.compare.constants import (
    BIAS_MARGINS,
    ELEMENTS_FOR_BIAS,
    LARGE_FOR_UPDATES,
    LATE_RERUNS,
    RERUNS,
    few_steps,
    free_bias,
    margin_of,
)
from harness.compare.memory import equal, slabs
from harness.compare.values import differing, few_unequal, is_inexact, widened

Corner = tuple[int, ...]  # Of a slab.


@dataclass(frozen=True)
class Drift:
    """How a whole tensor differs from eager's, each as a share of eager's values."""

    scale: float = 0.0
    offset: float = 0.0
    distance: float = 0.0
    of_update: float = 0.0  # The distance, as a share of what the call has added to an argument.
    elements: int = 0  # That differ.

    @classmethod
    def of(
        cls, eager: Tensor, other: Tensor, before: Tensor | None, skipped: Tensor | None = None
    ) -> Drift:
        sums = torch.zeros(8, dtype=torch.float64, device=eager.device)
        for slab in slabs(eager):
            # A call mostly writes a small part of a cache.
            at = (before is not None and few_unequal(eager[slab], before[slab])) or ...
            values = widened(eager[slab][at])
            gaps = widened(other[slab][at]) - values
            update = values if before is None else values - widened(before[slab][at])
            counted = gaps.isfinite() & (True if before is None else update != 0)
            counted &= True if skipped is None else ~skipped[slab][at]
            values, gaps, update = (
                values[counted],
                gaps[counted],
                update[counted].nan_to_num(0, 0, 0),
            )
            sizes = values.abs()
            # Each element counts about alike, so that a few large ones do not decide.
            weights = (sizes**2 + sizes[sizes > 0].median() ** 2).reciprocal().nan_to_num(0, 0)
            along = (gaps * values.conj()).real
            parts = [along * weights, sizes**2 * weights, gaps.real, sizes]
            parts += [gaps.abs() ** 2, sizes**2, update.abs() ** 2, gaps != 0]
            sums += torch.stack([each.sum(dtype=torch.float64) for each in parts])
        scale, weight, offset, size, squares, of_values, of_update, elements = sums.tolist()
        shares = [(scale, weight), (offset, size), (squares, of_values), (squares, of_update)]
        scale, offset, distance, of_update = (x / whole if whole else 0.0 for x, whole in shares)
        return cls(scale, offset, math.sqrt(distance), math.sqrt(of_update), int(elements))

    def is_suspect(self, dtype: torch.dtype) -> bool:
        """Whether elements that are each within a few steps may be wrong together."""
        bias = max(abs(self.scale), abs(self.offset))
        is_biased = self.elements >= ELEMENTS_FOR_BIAS and bias > free_bias(dtype)
        return is_biased or self.of_update > LARGE_FOR_UPDATES


@dataclass(frozen=True)
class Excess:
    """What rounding does not explain."""

    mask: Tensor
    element: tuple[int, ...] = ()  # The furthest beyond it.
    gap: float = 0.0  # At that element.
    allowed: float = 0.0
    most_allowed: float = 0.0  # At any element.


@dataclass
class Spread:
    """Where the reruns have taken one value. A slab that none has changed takes no memory."""

    # For each element, the lowest and highest value; of floats, the largest distance from eager's.
    ranges: dict[Corner, tuple[Tensor, Tensor]] = field(default_factory=dict)
    drifts: list[Drift] = field(default_factory=list)
    changes_shape: bool = False
    by_range: bool = False
    # Of the late reruns: the elements that went beyond all earlier ones, and the furthest of them.
    outliers: int = 0
    furthest: float = 0.0

    def add(self, eager: Tensor, rerun: Tensor, before: Tensor | None) -> None:
        if (eager.shape, eager.dtype) != (rerun.shape, rerun.dtype):
            self.changes_shape = True
            return
        self.drifts.append(Drift.of(eager, rerun, before))
        for slab, corner in _slabs(eager):
            values, moved = _comparable(eager[slab]), _comparable(rerun[slab])
            if equal(values, moved):
                continue
            if self._is_ranged(eager):
                low, high = self.ranges.get(corner, (values, values))
                self.ranges[corner] = torch.fmin(low, moved), torch.fmax(high, moved)
            else:
                gaps = (moved - values).abs()
                wavers = ~(gaps < math.inf)
                wavers &= differing(values, moved, 0, 0) if wavers.any() else False
                reach, wavered = self.ranges.get(corner, (gaps.new_zeros(()), wavers))
                if len(self.drifts) > RERUNS[-1] - LATE_RERUNS:
                    least = few_steps(eager.dtype)[0] * values.abs()
                    beyond = gaps[gaps > least.maximum(margin_of(eager.dtype) * reach)]
                    self.outliers += len(beyond := beyond[beyond.isfinite()])
                    self.furthest = max(self.furthest, float(beyond.max()) if len(beyond) else 0)
                self.ranges[corner] = torch.maximum(reach, gaps.nan_to_num(0, 0)), wavered | wavers

    def _is_ranged(self, eager: Tensor) -> bool:
        return not eager.is_complex() and (self.by_range or not is_inexact(eager.dtype))

    def excess(self, eager: Tensor, compiled: Tensor, doubtful: Tensor) -> Excess:
        mask, worst, most = doubtful.clone(), (0.0, 0.0, 0.0, (0,) * eager.dim()), 0.0
        for slab, corner in _slabs(eager):
            values, actual = _comparable(eager[slab]), _comparable(compiled[slab])
            gaps = (widened(actual) - widened(values)).abs()
            allowed = torch.zeros_like(gaps)
            if corner in self.ranges and self._is_ranged(eager):
                low, high = self.ranges[corner]
                mask[slab] &= ~((low <= actual) & (actual <= high))
                allowed = (widened(torch.where(actual < values, low, high)) - widened(values)).abs()
            elif corner in self.ranges:
                reach, wavers = self.ranges[corner]
                allowed = margin_of(eager.dtype) * widened(reach)
                mask[slab] &= ~((gaps <= allowed) | (wavers & ~gaps.isfinite()))
            most = max(most, float(allowed.nan_to_num(0, 0).max()))
            beyond = (gaps - allowed).nan_to_num(math.inf, math.inf).clamp(min=1e-300)
            beyond = beyond.where(mask[slab], 0)
            at = torch.unravel_index(beyond.argmax(), beyond.shape) if beyond.dim() else ()
            index = tuple(start + int(offset) for start, offset in zip(corner, at, strict=True))
            worst = max(worst, (float(beyond[at]), float(gaps[at]), float(allowed[at]), index))
        return Excess(mask, worst[3], worst[1], worst[2], most)

    def has_such_outliers(self, excess: Excess) -> bool:
        """Returns whether a rerun, too, has so many elements that no other rerun explains.

        Among a million inputs of a ReLU, some change sides too rarely for the reruns to show it.
        """
        is_few = int(excess.mask.count_nonzero()) <= self.outliers // LATE_RERUNS
        return is_few and excess.gap - excess.allowed <= self.furthest

    def bias(self, drift: Drift, dtype: torch.dtype) -> tuple[str, float, float] | None:
        """The field of `drift` that is furthest beyond the reruns', its value, and its limit."""
        if drift.elements < ELEMENTS_FOR_BIAS or not self.drifts:
            return None
        found = []
        for name, margin in BIAS_MARGINS.items():
            noise = max(abs(getattr(each, name)) for each in self.drifts)
            limit = margin * noise + free_bias(dtype)
            if abs(value := getattr(drift, name)) > limit:
                found.append((name, value, limit))
        return max(found, key=lambda each: abs(each[1]) / (each[2] or 1e-300), default=None)

    def large_share(self, large: float) -> tuple[float, bool] | None:
        """The noise as a share, if it is large, and whether that is of the call's update."""
        first = self.drifts[: RERUNS[0]] or [Drift()]  # So that later reruns change no report.
        of_values = sum(each.distance for each in first) / len(first)
        of_update = sum(each.of_update for each in first) / len(first)
        if of_values > large:
            return of_values, False
        return (of_update, True) if of_update > LARGE_FOR_UPDATES else None


def _slabs(tensor: Tensor) -> Iterator[tuple[tuple[slice, ...], Corner]]:
    return ((slab, tuple(part.start for part in slab)) for slab in slabs(tensor))


def _comparable(values: Tensor) -> Tensor:
    """The values in a dtype with arithmetic that holds them all."""
    if values.is_floating_point():
        return values.to(torch.float64 if values.dtype == torch.float64 else torch.float32)
    return widened(values) if values.is_complex() else values.to(torch.int64)

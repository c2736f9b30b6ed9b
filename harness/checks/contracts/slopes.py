"""The slope of a result along one direction: by differences of the forward, and by the formula."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.capture.frozen_args import Tensors
from harness.capture.frozen_call import FrozenCall
from harness.compare.nudging import Nudging
from harness.compare.values import widened
from harness.model.raising import UserCodeError
from harness.subjects.eager_op_call import Forward, Gradients, random_cotangents

# As shares of each element's own size, so that no step crosses zero or leaves a domain there.
_STEPS = [2.0**-exponent for exponent in (2, 3, 4, 5, 8, 11, 14, 20)]
_LEAST_ERROR = 1e-3  # As in gradcheck. Kernels approximate exp and tanh.
_MARGIN, _RERUNS = 3, 2


class Fit(Enum):
    AGREES, DIFFERS, FLAT, UNKNOWN = range(4)


@dataclass(frozen=True)
class Slope:
    """The slope of the result's sum under the cotangent, at one step, per unit of the direction."""

    step: float
    numerical: float
    analytic: float
    size: float  # The norm of the terms of `numerical`.
    bend: float  # That of the second differences: curvature, kinks, jumps and rounding.
    noise: float

    @property
    def error(self) -> float:
        return _MARGIN * (self.bend + self.noise) + _LEAST_ERROR * self.size

    @property
    def gap(self) -> float:
        return self.analytic - self.numerical

    @property
    def is_straight(self) -> bool:
        return self.size > 0 and self.bend <= self.size / 8

    def agrees(self, largest_error: float) -> bool:
        is_idle = not self.size and abs(self.analytic) <= self.error
        return is_idle or abs(self.gap) <= self.error <= largest_error


def _are_consistent(slopes: Sequence[Slope]) -> bool:
    """Returns whether one value is within the error of all, and of what curvature may add."""
    reaches = [(each.numerical, each.error + 4 * each.step * each.size) for each in slopes]
    return all(at - by <= other + its for at, by in reaches for other, its in reaches)


def fit_of(slopes: Sequence[Slope]) -> tuple[Fit, Slope | None]:
    """Takes the slopes at all steps, largest first.

    A formula differs only if the estimates converge, and not on what it gives: two in a row are far
    nearer to each other than to it, and none contradicts them.
    """
    for at, pair in enumerate(itertools.pairwise(slopes if _are_consistent(slopes) else ())):
        apart = abs(pair[0].numerical - pair[1].numerical)
        stays_straight = all(x.is_straight or x.bend <= x.noise for x in slopes[at:])
        if stays_straight and all(
            x.is_straight and not abs(x.gap) <= max(x.error, 4 * apart) for x in pair
        ):
            return Fit.DIFFERS, min(pair, key=lambda each: each.error)
    if any(not each.size and not abs(each.analytic) <= 4 * each.error for each in slopes):
        return Fit.FLAT, None
    moving = [each for each in slopes if each.size]
    is_telling = any(each.agrees(abs(each.numerical) / 3) for each in moving or slopes)
    is_doubted = any(each.is_straight and abs(each.gap) > each.error for each in slopes)
    return Fit.AGREES if is_telling and not is_doubted else Fit.UNKNOWN, None


def flat(values: Tensor) -> Tensor:
    """The real numbers of a tensor, in float64 on the CPU."""
    values = widened(values.detach().to_dense().cpu()).resolve_conj().resolve_neg()
    return (torch.view_as_real(values) if values.is_complex() else values).flatten().clone()


@dataclass
class _Point:
    """The results and, for each alone, the gradients."""

    values: Tensors
    gradients: dict[str, Gradients]

    @classmethod
    def of(cls, call: FrozenCall, cotangents: Tensors, rerun: int | None = None) -> _Point:
        point = cls({}, {})
        for root in cotangents:
            mode = None if rerun is None else EveryOp(Nudging(rerun), fill_with_zeros)
            forward = Forward.of(call, mode)
            point.values[root] = flat(forward.roots[root])
            # Copies, since a formula may overwrite them.
            alone = {
                path: x.clone() if path == root else torch.zeros_like(x)
                for path, x in cotangents.items()
            }
            found = forward.backward(alone).items()
            point.gradients[root] = {p: None if each is None else flat(each) for p, each in found}
        return point


@dataclass
class Slopes:
    call: FrozenCall
    most_roots: int | None = None
    _reruns: list[_Point] | None = None
    _moved: dict[float, tuple[Tensor, Tensors | None]] = field(default_factory=dict)
    _direction: Tensor | None = None
    _best_step: float = 0.0

    def __post_init__(self) -> None:
        roots = {p: each for p, each in Forward.of(self.call).roots.items() if each.numel()}
        roots = dict(itertools.islice(roots.items(), self.most_roots))
        self._cotangents, self._arguments = random_cotangents(roots), self.call.tensors()
        self.dtypes = {path: each.dtype for path, each in roots.items()}
        self.point = _Point.of(self.call, self._cotangents)

    def argument(self, path: str) -> Tensor:
        return flat(self._arguments[path])

    def along(self, root: str, path: str, direction: Tensor) -> tuple[Fit, Slope | None]:
        dtypes = self.dtypes[root], self._arguments[path].dtype, self.call.autocast_dtype
        eps = max(torch.finfo(each).eps for each in dtypes if each)
        steps = [each for each in _STEPS if each >= 4 * eps] or _STEPS[:1]
        best = self._best_step or math.sqrt(eps)
        # A kernel may be less precise than its dtype, and then a larger step is better.
        for step in sorted(steps, key=lambda each: abs(math.log(each / best)))[:3]:
            slope = self.at(root, path, direction, step)
            if slope is None or (slope.analytic and not slope.size):
                break
            if slope.agrees(slope.size / 50):
                self._best_step = step if slope.size else self._best_step
                return Fit.AGREES, slope
        self._measure_noise()
        return fit_of([x for step in steps if (x := self.at(root, path, direction, step))])

    def at(self, root: str, path: str, direction: Tensor, step: float) -> Slope | None:
        """Returns the slope; None if the op refuses the step, or its result is no longer finite."""
        (start, below), (end, above) = (self._move(path, direction, x) for x in (-step, step))
        middle = self.point.values[root]
        if not (below and above and below[root].shape == above[root].shape == middle.shape):
            return None
        counted, moved = middle.isfinite(), direction != 0
        weights, delta = flat(self._cotangents[root])[counted], (end - start)[moved]
        low, middle, high = (weights * x[counted] for x in (below[root], middle, above[root]))
        if not (low + high).isfinite().all():
            return None

        def terms(point: _Point) -> Tensor:
            gradient = point.gradients[root][path]
            return delta * (0 if gradient is None else gradient[moved])

        own, eps = terms(self.point), torch.finfo(self.dtypes[root]).eps
        noise = float(middle.norm() / 2) * eps
        noise += (
            float(own.nan_to_num(0, 0, 0).norm()) * torch.finfo(self._arguments[path].dtype).eps
        )
        spreads = [
            _norm(weights * each.values[root][counted] - middle) + _norm(terms(each) - own)
            for each in self._reruns or ()
        ]
        sums = (high - low).sum(), own.sum(), (high - low).norm(), (high + low - 2 * middle).norm()
        figures = (*sums, max([noise, *spreads]))
        return Slope(step, *(float(each) / (2 * step) for each in figures))

    def stands_still(self, root: str, path: str, direction: Tensor) -> bool:
        """Returns whether a step that is far beyond the rounding of its dtype changes nothing."""
        slope = self.at(root, path, direction, self._fine_step(path))
        return bool(slope and not slope.size)

    def _fine_step(self, path: str) -> float:
        return max(8 * torch.finfo(self._arguments[path].dtype).eps, _STEPS[-1])

    def has_stairs(self, root: str, path: str, direction: Tensor) -> bool:
        """Returns whether the forward, which is flat here, is flat at another level a step away."""
        for step in (1.0, -1.0):
            (_, one), (_, other) = (
                self._move(path, direction, step * x) for x in (1, 1 + self._fine_step(path))
            )
            here = self.point.values[root]
            if one and other and one[root].equal(other[root]) and not one[root].equal(here):
                return True
        return False

    def _move(self, path: str, direction: Tensor, step: float) -> tuple[Tensor, Tensors | None]:
        """The argument after the step, as its dtype holds it, and the results there."""
        if direction is not self._direction:
            self._direction, self._moved = direction, {}
        if step not in self._moved:
            like, values = self._arguments[path], self.argument(path) + step * direction
            values = torch.view_as_complex(values.view(-1, 2)) if like.is_complex() else values
            argument = torch.empty_like(like).copy_(values.view(like.shape))
            start = flat(argument)  # The op may write to it.
            self._moved[step] = start, None
            with suppress(UserCodeError):  # It may check its arguments' range.
                roots = Forward.of(self.call, values={path: argument}).roots
                if roots.keys() >= self.dtypes.keys():
                    self._moved[step] = start, {p: flat(roots[p]) for p in self.dtypes}
        return self._moved[step]

    def _measure_noise(self) -> None:
        if self._reruns is None:
            self._reruns = []
            for rerun in range(_RERUNS):
                with suppress(UserCodeError):  # The second differences still show most of it.
                    point = _Point.of(self.call, self._cotangents, rerun)
                    if all(x.shape == self.point.values[p].shape for p, x in point.values.items()):
                        self._reruns.append(point)


def _norm(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).norm())

"""Quick measures of how near two tensors are."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.compare.constants import (
    ELEMENTS_FOR_BIAS,
    LARGE_FOR_UPDATES,
    SPREAD_OF_ESTIMATES,
    few_steps,
    free_bias,
    margin_of,
    step_of,
)
from harness.compare.memory import slabs
from harness.compare.values import bits, few_unequal, has_arithmetic


@dataclass(frozen=True)
class Closeness:
    agrees: bool  # If not, it is in doubt.
    # These two are shares of the norm of eager's values.
    distance: float = 0.0
    noise: float = 0.0


def closeness(
    eager: Tensor,
    compiled: Tensor,
    noise: Tensor | None,
    large: float,
    before: Tensor | None = None,
    is_gradient: bool = False,
) -> Closeness:
    """Holds each element against its estimated noise, and the tensor against a bias.

    A distance that is `large` stays in doubt, so that reruns can say how little is known.
    """
    if not (eager.is_floating_point() and has_arithmetic(eager.dtype)):
        return Closeness(torch.equal(bits(eager), bits(compiled)))
    totals, dtype = [0.0] * 10, eager.dtype
    for slab in slabs(eager):
        sums = _sums(eager[slab], compiled[slab], None if noise is None else noise[slab])
        totals = [one + other for one, other in zip(totals, sums, strict=True)]
    beyond, elements, along, weight, spread, offset, size, squares, of_values, of_noise = totals
    if not (beyond or squares):
        return Closeness(True, 0.0, _share(of_noise, of_values))
    distance, is_biased = _share(squares, of_values), False
    if elements >= ELEMENTS_FOR_BIAS:
        # The mean of few errors, or of large ones, is not near zero.
        chance = margin_of(dtype) * SPREAD_OF_ESTIMATES
        is_biased = (
            abs(along) > free_bias(dtype) * weight + chance * math.sqrt(weight)
            or abs(offset) > free_bias(dtype) * size + chance * math.sqrt(of_noise)
            or spread > (SPREAD_OF_ESTIMATES * margin_of(dtype) / 2) ** 2 * elements
        )
    is_zero = is_gradient and of_values <= of_noise  # But for rounding.
    hides = before is not None and _hides_update(eager, before, squares)
    agrees = not (beyond or is_biased or hides) and (distance <= large or is_zero)
    return Closeness(agrees, distance, _share(of_noise, of_values))


def _share(squares: float, of: float) -> float:
    return math.sqrt(squares / of) if of else float(squares > 0)


def _hides_update(eager: Tensor, before: Tensor, squares: float) -> bool:
    updates = (
        (eager[at].double() - before[at].double()).nan_to_num(0, 0, 0) for at in slabs(eager)
    )
    return squares > LARGE_FOR_UPDATES**2 * sum(float(each.square().sum()) for each in updates)


def _sums(eager: Tensor, compiled: Tensor, noise: Tensor | None) -> list[float]:
    dtype, work = eager.dtype, torch.float64 if eager.element_size() > 4 else torch.float32
    if noise is not None and few_unequal(noise, 0):  # A cache, of which little has been written.
        at = (noise != 0) | (bits(eager) != bits(compiled))
        eager, compiled, noise = eager[at], compiled[at], noise[at]
    values, other = eager.to(work), compiled.to(work)
    gaps, sizes = other - values, values.abs()
    beyond = 0
    if not math.isfinite(float(gaps.sum()) + float(sizes.sum())):  # Such as a mask's.
        is_odd = ~gaps.isfinite() | (sizes >= torch.finfo(dtype).max / 4)
        beyond = int((is_odd & (values != other) & ~(values.isnan() & other.isnan())).sum())
        values, gaps, sizes = (each.masked_fill(is_odd, 0) for each in (values, gaps, sizes))
        noise = None if noise is None else noise.masked_fill(is_odd, 0)
    rtol, atol = few_steps(dtype)
    least = sizes * min(step_of(dtype), rtol / margin_of(dtype))
    noise = least if noise is None else least.maximum(noise)
    scale = noise.clamp(min=max(atol, torch.finfo(work).tiny))
    shares, weights = (gaps / scale).reshape(-1), (values / scale).reshape(-1)
    beyond += int(shares.numel() and not shares.abs().max() <= margin_of(dtype))
    sums = [noise.count_nonzero(), shares @ weights, weights @ weights, shares @ shares]
    norms = map(_squared_norm, (gaps, values, noise))
    return [beyond, *map(float, [*sums, gaps.sum(), sizes.sum()]), *norms]


def _squared_norm(values: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    if not 1e-15 < norm < 1e15:  # The squares may have left float32's range.
        norm = float(torch.linalg.vector_norm(values, dtype=torch.float64))
    return norm * norm


def distance(one: Tensor, other: Tensor) -> float:
    """Returns the norm of the difference, as a share of the first's. Equal NaN count as equal."""
    if one.shape != other.shape:
        return math.inf
    squares = whole = 0.0
    for slab in slabs(one):
        first, second = (_numbers(each[slab]).to(one.device) for each in (one, other))
        is_same = (first == second) | (first.isnan() & second.isnan())
        squares += float(
            (first - second).abs().nan_to_num(math.inf).where(~is_same, 0).square().sum()
        )
        whole += float(first.abs().nan_to_num(0, 0).square().sum())
    return _share(squares, whole)


def _numbers(values: Tensor) -> Tensor:
    if values.is_complex():
        return values.to(torch.complex128)
    return (values if has_arithmetic(values.dtype) else bits(values)).double()

"""Each number that a verdict on rounding rests on, with what justifies it.

A *step* is a dtype's `eps`, as a share of a value. Tables are by the bytes of a real number.
docs/comparing.md has the measurements that hold them to no false alarm, and to the faults caught.
"""

import functools

import torch

from harness.compare.values import is_inexact

# How far one op may move a number. Rounding itself moves it by half a step at most. Half precision
# gets a little more, so that a nudge can reach the next number; wide kernels round several times.
_STEPS_OF_AN_OP = {1: 0.5, 2: 0.8, 4: 4, 8: 32}
# Within these an element agrees with no measuring. Eleven is the rtol of `assert_close` in float32.
_FEW_STEPS = {1: 1, 2: 2, 4: 11, 8: 64}
# How many times its noise an element may be off. In float32 and float64, kernels' own
# approximations of exp and its kin count, which no rerun sees. In less, they vanish.
_MARGINS = {1: 2, 2: 2, 4: 4, 8: 4}
# The steps by which one rounded constant can bias a whole tensor. No constant is rounded to fp8,
# so that gets what bfloat16 does.
_STEPS_OF_BIAS = {2: 1, 4: 11, 8: 64}

# The largest of 4 reruns is about 1.5 standard deviations, and that of 32 about 2.3. A tie that
# flips in a third of the reruns is missed by 32 of them once in 400,000 times.
RERUNS = (4, 8, 16, 32)
# Each of these last ones is judged by those before it, which shows how often sound values fail.
LATE_RERUNS = 8
GROSS = 8  # While a program is shrunk, so many times the first reruns' noise needs no more reruns.
ELEMENTS_FOR_BIAS = 16  # The mean of fewer errors is no steadier than one of them.
# How many times the reruns' bias a tensor may have. A norm varies far less between them.
BIAS_MARGINS = {"scale": 2, "offset": 2, "distance": 1.25}
# Up to this many terms, the error of a sum is that of one op. Past it, the error grows with the
# root of the length: a kernel that sums columns adds one row after the other.
USUAL_TERMS = 512
# From this many elements on, a weight takes longer to nudge than its product takes to run.
LARGE_WEIGHT = 1 << 18
# Eager's own runs may differ by this many times `few_steps`, since atomic adds have no order.
UNORDERED_ADDS = 8

# Past these, agreeing within the noise says little. Of the values, it is what hides a 3% fault
# at a margin of two; of what a call adds to an argument, what hides half of that.
LARGE_FOR_VALUES, LARGE_FOR_UPDATES = 0.015, 0.2
# Between checkpoints, a bias is still seen in far more noise than that, since nothing has mixed
# the elements. A residual stream of 60 additions in bfloat16 has up to 4%.
LARGE_FOR_STRETCHES = 0.1
# The root mean square of the differences, each as a share of its estimate. Two independent
# roundings give 0.5 at most.
SPREAD_OF_ESTIMATES = 0.6

SAMPLES = 64  # Of a tensor, to tell which recorded one it is.
# Unrelated values are about 1.4 apart, and a lost one is 1. Nearer than this, they are one value.
SAME_VALUE = 0.5
# Rounding alone keeps two samples nearer than this, in fp8 too, where few elements flip.
SAME_CALL = 0.05
# A difference is harmless if its effect is this much less than that of a random half of it.
HARMLESS = 4


def _width(dtype: torch.dtype) -> int:
    return dtype.to_real().itemsize


@functools.cache
def step_of(dtype: torch.dtype) -> float:
    """Returns how far, for its size, one op may move a number."""
    return _STEPS_OF_AN_OP[_width(dtype)] * torch.finfo(dtype).eps


@functools.cache
def few_steps(dtype: torch.dtype) -> tuple[float, float]:
    """Returns the rtol and atol within which an element agrees without any measuring."""
    if not is_inexact(dtype):
        return 0.0, 0.0
    limits = torch.finfo(dtype)
    rtol = _FEW_STEPS[_width(dtype)] * limits.eps
    return rtol, rtol * limits.tiny


def margin_of(dtype: torch.dtype) -> int:
    return _MARGINS[_width(dtype)]


def free_bias(dtype: torch.dtype) -> float:
    if not is_inexact(dtype):
        return 0.0
    dtype = torch.bfloat16 if _width(dtype) == 1 else dtype
    return _STEPS_OF_BIAS[_width(dtype)] * torch.finfo(dtype).eps


def growth(terms: int) -> float:
    """Returns how many times the usual step the error of a sum is."""
    return float(max(terms / USUAL_TERMS, 1) ** 0.5)


def nearer(elements: int) -> float:
    """Returns the ratio from which one distance is surely less than another.

    That is three standard errors of a norm, and at least 5%.
    """
    return float(min(max(1 - 3 / max(elements, 1) ** 0.5, 0.5), 0.95))

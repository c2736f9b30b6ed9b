"""Finds the elements of eager's results that an overflow of eager's own has reached."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness._torch.ops.dispatching import Dispatched, EveryOp, tensors_in
from harness._torch.ops.rounding import Rounding, rounding_of, takes_running_mean
from harness._torch.tensors import fill_with_zeros
from harness.compare.snapshot import Call
from harness.compare.values import differing
from harness.model.raising import UserCodeError
from harness.subjects.subject import Subject

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_GROSS = 0.1  # As a share of the right value. Rounding does less, unless terms cancel.


def with_overflows(subject: Subject) -> Sequence[Call]:
    """Marks the elements that change if each op's overflows are mended, or else are spoilt."""
    calls = subject.calls
    for factor in (1, math.nan, -1):  # A later op, such as a clamp or an argmax, may hide some.
        with suppress(UserCodeError):
            others = subject.run(EveryOp(functools.partial(_mended, factor), fill_with_zeros))
            calls = [_marked(*each) for each in zip(calls, others, strict=False)]
    return calls


def _marked(call: Call, rerun: Call) -> Call:
    masks = dict(call.overflowed)
    for path in call.after.views:
        one, other = call.after.numbers(path), rerun.after.numbers(path)
        if one is not None and other is not None and one.shape == other.shape:
            masks[path] = differing(one, other, 0, 0) | masks.get(path, False)
    backward = call.backward and rerun.backward and _marked(call.backward, rerun.backward)
    return replace(call, overflowed=masks, backward=backward or call.backward)


def _mended(factor: float, call: Dispatched) -> Any:
    facts, operands = call.facts, list(filter(_is_float, call.tensors))
    if facts.is_view or facts.is_kernel or facts.is_random or facts.allocates or not operands:
        return call.run(call.args, call.kwargs)
    is_at_limit = any(map(_is_far, operands))
    right = _in_float64(call) if any(each.dtype in _NARROW for each in operands) else []
    bounds = _of_sizes(call) if factor != 1 and is_at_limit else []
    result = call.run(call.args, call.kwargs)
    for index, own in enumerate(tensors_in(result)):
        if not _is_float(own):
            continue
        values = own
        if index < len(right) and (wide := right[index].double()).shape == own.shape:
            is_off = ~torch.isclose(own.double(), wide, _GROSS, 0, equal_nan=True)
            is_off &= is_at_limit | (own.isfinite() != wide.isfinite())
            values = _nearest_number(wide, own.dtype).where(is_off, own)
        elif is_at_limit:  # No dtype is wider than float64.
            has_underflowed = (own == 0) & all(each.all() for each in operands)
            values = own.nan_to_num().masked_fill(has_underflowed, torch.finfo(own.dtype).tiny)
        is_mended = differing(own, values, 0, 0)
        if index < len(bounds) and bounds[index].shape == own.shape:
            is_mended |= bounds[index].isinf() & own.isfinite()
        if is_mended.any():
            own.copy_((values * factor).where(is_mended, own))
    return result


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in (*_NARROW, torch.float64)


def _is_far(tensor: Tensor) -> bool:
    """Returns whether the square of one of its numbers is out of range."""
    squares = tensor * tensor
    return bool(((squares.isinf() | (squares == 0)) & tensor.isfinite() & (tensor != 0)).any())


def _of_sizes(call: Dispatched) -> list[Tensor]:
    """Returns a sum of its terms' sizes. Where that is infinite, the order of the terms decides."""
    if rounding_of(call) not in (Rounding.SUMS, Rounding.MULTIPLIES) or takes_running_mean(call):
        return []
    sizes = call.changed(lambda x: x.abs() if _is_float(x) else x.clone())
    return list(tensors_in(call.run(*sizes)))


def _in_float64(call: Dispatched) -> list[Tensor]:
    """Returns the op's results for wider copies of its operands; none if it has no such kernel."""
    args, kwargs = call.changed(
        lambda x: x.to(torch.float64 if _is_float(x) else x.dtype, copy=True)
    )
    if kwargs.get("dtype") in _NARROW:
        kwargs = {**kwargs, "dtype": torch.float64}
    with suppress(RuntimeError):
        return list(tensors_in(call.run(args, kwargs)))
    return []


def _nearest_number(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds, but no number to infinity or to zero."""
    limits = torch.finfo(dtype)
    sizes = wide.abs().clamp(limits.tiny * limits.eps, limits.max).copysign(wide)
    return sizes.where(wide.isfinite() & (wide != 0), wide).to(dtype)

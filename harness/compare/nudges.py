"""Moves the numbers of one tensor by about a rounding step.

How far a number moves is a hash of its value. So equal numbers stay equal, and a wrong choice
among exact ties is never put down to rounding.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.compare.memory import slabs
from harness.compare.values import bits, few_unequal, flat, is_inexact


def nudge(values: Tensor, salt: int, like: torch.dtype, step: float, least: float) -> Tensor:
    """Moves each value by up to `step` of its size, or with 0 by up to half a unit of `like`."""
    work = values if values.dtype.itemsize >= 4 else values.float()
    size, limits = work.abs(), torch.finfo(like)
    width = 8 * work.dtype.itemsize
    # The product wraps round, so its top bits depend on all of the value's.
    shift = (bits(size) * (salt % 2 ** (width - 1))).to(work.dtype) * 2.0 ** (1 - width)
    reach = size.clamp(min=limits.tiny)
    reach = reach * step + least if step else reach.log2().floor().exp2() * (limits.eps / 2)
    moved = (size + shift * reach).clamp(0, limits.max).copysign(work)
    return torch.where((size > 0) & (size <= limits.max), moved, work).to(values.dtype)


def by_slab(values: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns a changed copy, with the same strides."""
    values = values.resolve_conj().resolve_neg()
    source = flat(values)
    target = torch.empty_like(source)
    one, other = (torch.view_as_real(x) if x.is_complex() else x for x in (source, target))
    for slab in slabs(one):
        if at := few_unequal(one[slab], 0):  # Zeros stay, and a cache is mostly zeros.
            other[slab].copy_(one[slab])[at] = change(one[slab][at])
        else:
            other[slab] = change(one[slab])
    return target.as_strided(values.shape, values.stride())


def is_whole(values: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether all are small whole numbers, such as positions, which nothing rounded."""
    if values.is_complex():
        return False
    limit = 1 / torch.finfo(dtype).eps
    # Most tensors fail on their first few elements.
    for part in (values[(slice(4),) * values.dim()], *(values[each] for each in slabs(values))):
        sizes = part[few_unequal(part, 0) or ...].to(torch.float64).abs().nan_to_num(0, 0)
        if (sizes != sizes.floor().clamp(max=limit)).any():
            return False
    return True


def wide(values: Tensor, copy: bool = False) -> Tensor:
    if not is_inexact(values.dtype):
        return values.clone() if copy else values
    return values.to(torch.complex128 if values.is_complex() else torch.float64, copy=copy)

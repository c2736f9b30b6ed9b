"""Compares elements, and says which differ."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from harness.compare.memory import slabs
from harness.compare.overlap import span

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHOWN = 4
_LARGE = 1 << 16  # Elements.


def widened(values: Tensor) -> Tensor:
    """The values in a dtype that has arithmetic, which fp8 on the CPU lacks."""
    if values.is_complex():
        return values.to(torch.complex128)
    return values.to(torch.float64)


def differing(eager: Tensor, compiled: Tensor, rtol: float, atol: float) -> Tensor:
    """A mask of the elements that differ. NaN equals only NaN, and an infinity only itself."""
    mask = torch.zeros(eager.shape, dtype=torch.bool, device=eager.device)
    for slab in slabs(eager):
        at = few_unequal(eager[slab], compiled[slab]) or ...
        mask[slab][at] = _differing(eager[slab][at], compiled[slab][at], rtol, atol)
    return mask


def few_unequal(one: Tensor, other: Tensor | int) -> tuple[Tensor, ...]:
    """The indices at which a large tensor differs, if they are so few that taking them pays."""
    if one.numel() < _LARGE or one.element_size() < 2:
        return ()
    mask = one != other
    return mask.nonzero(as_tuple=True) if 8 * mask.count_nonzero() < one.numel() else ()


def _differing(eager: Tensor, compiled: Tensor, rtol: float, atol: float) -> Tensor:
    if eager.is_complex():
        parts = [torch.view_as_real(widened(each)) for each in (eager, compiled)]
        same_parts = torch.isclose(parts[1], parts[0], 0, 0, equal_nan=True).all(-1)
        return ~(same_parts | torch.isclose(widened(compiled), widened(eager), rtol, atol))
    if not eager.is_floating_point() and rtol == atol == 0:
        return eager != compiled  # float64 would round large integers together.
    return ~torch.isclose(widened(compiled), widened(eager), rtol, atol, equal_nan=True)


@functools.cache
def has_arithmetic(dtype: torch.dtype) -> bool:
    """Whether values can be subtracted. Packed dtypes cannot, and are compared as bytes."""
    try:
        widened(torch.empty(1, dtype=dtype, device="cpu"))
    except RuntimeError:
        return False
    return True


@functools.cache
def is_inexact(dtype: torch.dtype) -> bool:
    """Whether the dtype rounds. One that holds only powers of two, as scales do, does not."""
    is_number = (dtype.is_floating_point or dtype.is_complex) and has_arithmetic(dtype)
    return is_number and torch.finfo(dtype).eps < 1


def flat(values: Tensor) -> Tensor:
    """Returns the memory from the first element to the last, gaps included."""
    return values.as_strided([span(values)], [1])


def bits(values: Tensor) -> Tensor:
    """Returns the values as integers, which can be indexed and compared whatever the dtype."""
    return values if values.is_complex() else values.view(_INTEGERS[values.dtype.itemsize])


def list_elements(
    name: str,
    mask: Tensor,
    eager: Tensor,
    compiled: Tensor,
    before: Tensor | None = None,
    sides: tuple[str, str] = ("eager", "compiled"),
) -> list[str]:
    """A line for each of the first few elements in `mask`."""
    positions: list[list[int]] = []  # The first few, and the last.
    for slab in slabs(mask):
        found = mask[slab].nonzero()
        corner = torch.tensor([part.start for part in slab], dtype=found.dtype, device=found.device)
        positions += (torch.cat([found[:_SHOWN], found[_SHOWN:][-1:]]) + corner).tolist()
    lines = []
    for position in positions[:_SHOWN]:
        index = tuple(position)
        label = f"{name}[{', '.join(map(str, index))}]" if index else name
        one, other = eager[index].item(), compiled[index].item()
        show = _formatter(one, other)
        line = f"{label}: {sides[0]} {show(one)}, {sides[1]} {show(other)}"
        if before is not None:
            line += f", before the call {show(before[index].item())}"
        lines.append(line)
    if len(positions) > _SHOWN:
        last = ", ".join(map(str, positions[-1]))
        lines.append(f"and {int(mask.count_nonzero()) - _SHOWN} more, up to {name}[{last}]")
    return lines


def _formatter(first: complex, second: complex) -> Callable[[complex], str]:
    """A function that prints numbers briefly, but with enough digits to tell these two apart."""
    if isinstance(first, int) or f"{first:.7g}" == f"{second:.7g}":
        return repr
    return lambda number: repr(type(number)(f"{number:.7g}"))

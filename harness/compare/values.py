"""Compares elements, and says which differ."""

from collections.abc import Callable

import torch
from torch import Tensor

from harness.compare.memory import slabs

_SHOWN = 4


def widened(values: Tensor) -> Tensor:
    """The values in a dtype that has arithmetic, which fp8 on the CPU lacks."""
    if values.is_complex():
        return values.to(torch.complex128)
    return values.to(torch.float64)


def differing(eager: Tensor, compiled: Tensor, rtol: float, atol: float) -> Tensor:
    """A mask of the elements that differ. NaN equals only NaN, and an infinity only itself."""
    mask = torch.empty(eager.shape, dtype=torch.bool, device=eager.device)
    for slab in slabs(eager):
        mask[slab] = _differing(eager[slab], compiled[slab], rtol, atol)
    return mask


def _differing(eager: Tensor, compiled: Tensor, rtol: float, atol: float) -> Tensor:
    if eager.is_complex():
        parts = [torch.view_as_real(widened(each)) for each in (eager, compiled)]
        same_parts = torch.isclose(parts[1], parts[0], 0, 0, equal_nan=True).all(-1)
        return ~(same_parts | torch.isclose(widened(compiled), widened(eager), rtol, atol))
    if not eager.is_floating_point() and rtol == atol == 0:
        return eager != compiled  # float64 would round large integers together.
    return ~torch.isclose(widened(compiled), widened(eager), rtol, atol, equal_nan=True)


def has_arithmetic(dtype: torch.dtype) -> bool:
    """Whether values can be subtracted. Packed dtypes cannot, and are compared as bytes."""
    try:
        widened(torch.empty(1, dtype=dtype))
    except RuntimeError:
        return False
    return True


def rounding_hint(eager: Tensor, compiled: Tensor, rtol: float, atol: float) -> list[str]:
    """Says what tolerance would pass, if the differences are small enough to be rounding."""
    largest = scale = 0.0
    for slab in slabs(eager):
        expected = widened(eager[slab])
        gaps = (widened(compiled[slab]) - expected).abs()
        finite = gaps.isfinite()
        if not finite.all() and _differing(eager[slab], compiled[slab], rtol, atol)[~finite].any():
            return []
        largest = max(largest, float(gaps.where(finite, 0).max()))
        scale = max(scale, float(expected.abs().where(finite, 0).max()))
    # Up to a hundred times the tolerance, but no more than a twentieth, of the largest value.
    limit = min(100 * rtol, 0.05) * scale
    is_quantised = eager.dtype in (torch.int8, torch.uint8)
    if largest > (1 if is_quantised else limit):
        return []
    return [
        f"The largest difference is {largest:.2g}. If that is rounding (Inductor fuses ops and "
        "reorders sums), set tolerance=."
    ]


def list_elements(
    name: str,
    mask: Tensor,
    eager: Tensor,
    compiled: Tensor,
    before: Tensor | None = None,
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
        line = f"{label}: eager {show(one)}, compiled {show(other)}"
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

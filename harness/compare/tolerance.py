"""A case's `tolerance=`, and the fixed bounds that complete one which is given in part."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from harness.compare.memory import slabs
from harness.compare.values import widened
from harness.model.errors import DeclarationError

# (rtol, atol), as in torch.testing.assert_close.
_WIDE = dict.fromkeys([torch.float32, torch.complex64], (1.3e-6, 1e-5))
_WIDE |= dict.fromkeys([torch.float64, torch.complex128], (1e-7, 1e-7))
_HALF = (torch.float16, torch.bfloat16, torch.complex32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


@dataclass(frozen=True)
class Bounds:
    """A relative and an absolute bound. One that is None takes the dtype's default."""

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Tolerance:
    overall: Bounds = Bounds()
    by_dtype: Mapping[torch.dtype, Bounds] = field(default_factory=dict)
    by_name: Mapping[int | str, Bounds] = field(default_factory=dict)
    is_fixed: bool = False  # Whether even a value with no bounds of its own gets the defaults.
    is_brief: bool = False  # Whether only the results are judged, and a gross difference at once.
    # By path, the size that a gradient's error is measured against.
    gradient_scales: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, value: object) -> Tolerance:
        if value is None:
            return cls()
        if not isinstance(value, Mapping):
            return cls(_parse_bounds(value))
        rest = dict(value)
        overall = _parse_bounds({key: rest.pop(key) for key in ("rtol", "atol") if key in rest})
        for key in rest:
            if not isinstance(key, int | str | torch.dtype):
                raise DeclarationError(
                    f"A key of tolerance= is an output's index, a name or a dtype; got {key!r}."
                )
        bounds = {key: _parse_bounds(item) for key, item in rest.items()}
        by_dtype = {key: bounds.pop(key) for key in rest if isinstance(key, torch.dtype)}
        return cls(overall, by_dtype, bounds)

    def named(self, path: str) -> Bounds | None:
        """The bounds of the most specific name that covers `path`."""
        matches = [(_reach(key, path), bounds) for key, bounds in self.by_name.items()]
        reach, bounds = max(matches, key=lambda match: match[0], default=(0, None))
        return bounds if reach else None

    def unused_names(self, paths: Collection[str]) -> list[int | str]:
        return [key for key in self.by_name if not any(_reach(key, path) for path in paths)]

    def covers(self, path: str, dtype: torch.dtype) -> bool:
        """Whether the value is held to bounds. If not, it is held to the measured noise."""
        is_named = self.named(path) is not None or dtype in self.by_dtype
        return is_named or self.overall != Bounds() or self.is_fixed

    def bounds(self, path: str, eager: torch.Tensor) -> tuple[float, float]:
        """The rtol and atol for one tensor. Integers are exact unless they are singled out."""
        inexact = eager.is_floating_point() or eager.is_complex()
        given = self.named(path) or self.by_dtype.get(eager.dtype)
        given = given or (self.overall if inexact else Bounds())
        rtol, atol = _default(eager)
        if path in self.gradient_scales:
            rtol, atol = _for_gradient(eager, self.gradient_scales[path])
        return (
            rtol if given.rtol is None else given.rtol,
            atol if given.atol is None else given.atol,
        )


def _default(eager: torch.Tensor) -> tuple[float, float]:
    if eager.dtype in _HALF:
        # Inductor skips the roundings between fused ops, so an element near zero can be off by
        # a few roundings of a typical one. A fixed atol would pass anything on small values.
        rtol = 2 * torch.finfo(eager.dtype).eps
        return rtol, 2 * rtol * min(_typical(eager), 1.0)
    if eager.dtype in _FP8:
        # One step of the mantissa, and the smallest subnormal.
        step = 2.0 ** -(3 if "e4m3" in str(eager.dtype) else 2)
        return step, torch.finfo(eager.dtype).tiny * step
    return _WIDE.get(eager.dtype, (0.0, 0.0))


def _for_gradient(eager: torch.Tensor, scale: float) -> tuple[float, float]:
    """The default bounds of a gradient. They follow its size, which a mean makes tiny."""
    rtol, atol = _default(eager)
    if eager.dtype in _WIDE:
        return max(rtol, atol), atol * scale
    return rtol, max(atol, rtol * largest(eager) / 2)


def _typical(values: torch.Tensor) -> float:
    """The median size, without zeros. Sixteen bits have few enough values to count each."""
    dtype = torch.float16 if values.is_complex() else values.dtype
    counts = torch.zeros(1 << 15, dtype=torch.int64, device=values.device)
    for slab in slabs(values):
        sizes = values[slab].to(torch.complex64 if values.is_complex() else dtype).abs().to(dtype)
        patterns = sizes[sizes.isfinite() & (sizes > 0)].view(torch.int16)
        counts += patterns.bincount(minlength=len(counts))
    middle = (2 * counts.cumsum(0) >= counts.sum()).nonzero()[0]
    return float(middle.to(torch.int16).view(dtype))


def largest(values: torch.Tensor) -> float:
    sizes = (widened(values[slab]).abs().nan_to_num(0, 0) for slab in slabs(values))
    return max((float(each.max()) for each in sizes), default=0.0)


def _reach(key: int | str, path: str) -> int:
    """How many characters of `path` the key names; 0 if it names something else."""
    if key == 0 and path == "output":
        return len(path)
    for prefix in (str(key), f"output[{key!r}]", f"output.{key}", f"self.{key}"):
        if path.startswith(prefix) and path[len(prefix) :][:1] in ("", "[", ".", "{", " "):
            return len(prefix)
    return 0


def _parse_bounds(value: object) -> Bounds:
    numbers: list[object] = [value, value]
    if isinstance(value, tuple | list) and len(value) == 2:
        numbers = list(value)
    elif isinstance(value, Mapping) and set(value) <= {"rtol", "atol"}:
        numbers = [value.get("rtol"), value.get("atol")]
    checked: list[float | None] = []
    for number in numbers:
        if number is None or (isinstance(number, int | float) and 0 <= number < float("inf")):
            checked.append(number)
        else:
            raise DeclarationError(
                "A tolerance is a number, (rtol, atol) or {'rtol': ..., 'atol': ...}, finite and "
                f"not negative; got {value!r}."
            )
    return Bounds(*checked)

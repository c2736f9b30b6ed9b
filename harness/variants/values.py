"""`zeros`, `ties`, `extremes` and `nonfinite`: values that random numbers never have."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from harness.variants import edges
from harness.variants.dtypes import FLOAT_DTYPES
from harness.variants.placing import with_values
from harness.variants.variant import FOR_STOCK, PATHS, CallArgs, Variant, VariantKind

_Fill = Callable[[Tensor, torch.Generator], Tensor]
_SMALL_INTEGERS = (torch.int8, torch.uint8, torch.int16)
_INDICES = (torch.int32, torch.int64)  # Beside floats, that is what they mostly are.
_LEVELS = 4  # Of a tensor with ties, on each side of zero, at least.


def _sprinkled(
    tensor: Tensor, values: Sequence[float], share: float, at: torch.Generator
) -> Tensor:
    """Returns it with about that share of its elements drawn from `values`, and at least one."""
    draws = torch.rand(tensor.shape, generator=at, device="cpu")
    which = torch.randint(len(values), tensor.shape, generator=at, device="cpu")
    others = torch.tensor(values, dtype=tensor.dtype, device="cpu")[which].to(tensor.device)
    return others.where(((draws < share) | (draws == draws.min())).to(tensor.device), tensor)


def _limits(tensor: Tensor) -> list[float]:
    if not tensor.is_floating_point():
        return [torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max]
    limits = torch.finfo(tensor.dtype)
    sizes = limits.max, limits.max**0.6, limits.tiny  # The second overflows when it is squared.
    return [sign * each for each in sizes for sign in (1, -1)]


def _with_ties(tensor: Tensor, _: torch.Generator) -> Tensor:
    """Rounds to a few levels, which are whole numbers or their halves, quarters and so on."""
    finite = tensor[tensor.isfinite()]
    if not (tensor.is_floating_point() and len(finite)) or finite.min() == finite.max():
        return tensor
    step = 2.0 ** math.floor(math.log2(float(finite.abs().max()) / _LEVELS))
    return (tensor.double() / step).round().mul(step).to(tensor.dtype)


def _zeros(share: float, tensor: Tensor, at: torch.Generator) -> Tensor:
    return _sprinkled(tensor, [0.0, -0.0] if tensor.is_floating_point() else [0], share, at)


def _extremes(share: float, tensor: Tensor, at: torch.Generator) -> Tensor:
    return _sprinkled(tensor, _limits(tensor), share, at)


def _nonfinite(
    values: Sequence[float], share: float, tensor: Tensor, at: torch.Generator
) -> Tensor:
    return _sprinkled(tensor, values, share, at)


def _filled(paths: Sequence[str], fill: _Fill, args: CallArgs) -> CallArgs:
    generator, new = torch.Generator().manual_seed(0), {}
    for path in paths:
        old = args.tensors[path]
        new[path] = with_values(old, fill(old, generator))
    return args.replacing(new)


def with_zeros(paths: Sequence[str], args: CallArgs) -> CallArgs:
    """Returns the call with most elements of these tensors zero, if they are floats."""
    floats = [path for path in paths if args.tensors[path].dtype in FLOAT_DTYPES]
    return _filled(floats, functools.partial(_zeros, _MOST), args)


def _kind(word: str, words: str, fills: Sequence[_Fill], takes_integers: bool) -> VariantKind:
    def variant(paths: Sequence[str], fallback: Variant | None = None) -> Variant:
        first, *later = (functools.partial(_filled, paths, each) for each in fills)
        label = f"{words} in {PATHS}"
        return Variant(label, paths, first, later, fallback=fallback, is_guess=True)

    def make(args: CallArgs) -> Iterator[Variant]:
        dtypes = {path: args.tensors[path].dtype for path in args.sample}
        floats = [path for path, each in dtypes.items() if each in FLOAT_DTYPES]
        wanted = (*_SMALL_INTEGERS, *(() if floats else _INDICES)) if takes_integers else ()
        paths = [path for path, each in dtypes.items() if path in floats or each in wanted]
        if paths:
            yield variant(paths, variant(floats) if floats and floats != paths else None)

    return VariantKind(word, make, [FOR_STOCK])


# The first call of each has so few that most rows of a sum stay clear of them. The second has so
# many that each meets each in an op with two operands.
_FEW, _MANY, _MOST = 0.01, 0.75, 0.9
_INFINITIES = [math.inf, -math.inf]
VALUE_KINDS = (
    _kind("zeros", "zeros", [functools.partial(_zeros, x) for x in (0.5, 1)], True),
    _kind("ties", "ties", [_with_ties], False),
    _kind(
        "extremes", "extremes", [functools.partial(_extremes, x) for x in (_FEW, _MANY)], True
    ).in_audits(edges.extremes),
    _kind(
        "nonfinite",
        "infinities and NaN",
        [
            functools.partial(_nonfinite, [*_INFINITIES, math.nan], _FEW),
            functools.partial(_nonfinite, [*_INFINITIES, math.nan], _MANY),
            functools.partial(_nonfinite, [-math.inf], 1),  # As a mask leaves a row.
        ],
        False,
    ).in_audits(edges.nonfinite),
)

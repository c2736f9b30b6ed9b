"""An audit's `extremes`, `nonfinite` and `masks`: values that models reach and tests do not."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.variants.dtypes import FLOAT_DTYPES
from harness.variants.placing import with_values
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind

# exp overflows float32 at the first and float64 at the second, and no square overflows float32.
_LARGE, _HUGE, _TINY = 100.0, 1e4, 1e-4
# At these, a variance from the mean of the squares has lost most of its digits.
_FAR = {torch.float64: 1e8, torch.float32: 3e3, torch.float16: 30.0, torch.bfloat16: 30.0}
_MOST_TENSORS = 3


def changing(
    words: str, paths: Sequence[str], change: Callable[[Tensor], Tensor], **traits: Any
) -> Variant:
    """Makes a variant in which these tensors have other values."""

    def apply(args: CallArgs) -> CallArgs:
        olds = {path: args.tensors[path] for path in paths}
        return args.replacing({path: with_values(x, change(x.clone())) for path, x in olds.items()})

    return Variant(f"{words} in {PATHS}", paths, apply, is_guess=True, **traits)


def is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor[(0,) * tensor.dim()]).all())


def varied(tensor: Tensor) -> Tensor:
    """Returns other values for a constant tensor, of its sign and at most its size."""
    shares = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return tensor.where(tensor != 0, 1) * (0.25 + 0.75 * shares).to(tensor.device)


def floats_of(args: CallArgs) -> list[str]:
    """The floating tensors, read ones first. One that is written and constant may have to be."""
    paths = [path for path in args.sample if args.tensors[path].dtype in FLOAT_DTYPES]
    written = [x for x in paths if x in args.written and not is_constant(args.tensors[x])]
    return [path for path in paths if path not in args.written] + written


def _each_alone(args: CallArgs) -> list[str]:
    return floats_of(args)[: 2 if args.is_interpreted else _MOST_TENSORS]


def extremes(args: CallArgs) -> Iterator[Variant]:
    paths = _each_alone(args)
    for index, path in enumerate(paths):
        large = functools.partial(_scaled, _LARGE)
        yield changing("large values", [path], large, tries_derivative=not index)
        yield changing("zeros", [path], _with_zeros, has_ties=True)
    for path in paths[:1]:
        dtype = args.tensors[path].dtype
        if dtype != torch.float16:  # Any sum or square would leave its range.
            yield changing("huge values", [path], functools.partial(_scaled, _HUGE), has_ties=True)
            tiny = functools.partial(_scaled, _TINY)
            yield changing("tiny values", [path], tiny, tries_derivative=False)
        for words, sign in (("values far above zero", 1), ("values far below zero", -1)):
            shifted, is_coarse = functools.partial(_shifted, sign), dtype.itemsize < 4
            yield changing(words, [path], shifted, has_ties=is_coarse, tries_derivative=False)
        yield changing("only zeros", [path], torch.zeros_like, has_ties=True)


def _scaled(size: float, tensor: Tensor) -> Tensor:
    """Returns it with about that mean size. What stands for an infinity stays."""
    values = tensor.double()
    is_number = values.abs() < torch.finfo(tensor.dtype).max / 2
    typical = float(values[is_number & (values != 0)].abs().mean().nan_to_num(1))
    limit = torch.finfo(tensor.dtype).max / 2
    return (values * (size / typical)).clamp(-limit, limit).where(is_number, values)


def _shifted(sign: int, tensor: Tensor) -> Tensor:
    return _scaled(1, tensor) + sign * _FAR[tensor.dtype]


def _with_zeros(tensor: Tensor) -> Tensor:
    """Returns it with a row of zeros, and some more."""
    return _with_row(0, _sprinkled(0, tensor))


def _sprinkled(value: float, tensor: Tensor) -> Tensor:
    """Puts the value first, in the middle and last, where blocks begin and end."""
    flat = tensor.reshape(-1)
    flat[[0, len(flat) // 2, -1] if len(flat) > 3 else [-1]] = value
    return flat.view(tensor.shape)


def _with_row(value: float, tensor: Tensor, columns: int | None = None) -> Tensor:
    """Fills the first row, or its first columns. A vector counts as a column."""
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    rows[0, :columns] = value
    return rows.view(tensor.shape)


def nonfinite(args: CallArgs) -> Iterator[Variant]:
    for index, path in enumerate(_each_alone(args)):
        tensor = args.tensors[path]
        changes = {"NaN": functools.partial(_sprinkled, math.nan)}
        if not index:
            changes["infinities"] = functools.partial(_sprinkled, math.inf)
        changes["a row of -inf"] = functools.partial(_with_row, -math.inf)
        if tensor.dim() > 1 and (most := tensor.shape[-1] - 1):  # As left padding leaves it.
            changes["a row that begins with -inf"] = functools.partial(
                _with_row, -math.inf, columns=most
            )
        yield from (changing(words, [path], x, has_ties=True) for words, x in changes.items())


def _masks(args: CallArgs) -> Iterator[Variant]:
    for path in args.sample:
        tensor = args.tensors[path]
        is_named = "mask" in path.lower() and not (
            tensor.is_floating_point() or tensor.is_complex()
        )
        is_mask = tensor.dtype == torch.bool or (
            is_named and bool(((tensor == 0) | (tensor == 1)).all())
        )
        for value in (False, True) if is_mask and path not in args.written else ():
            if tensor.dim() > 1:
                row = functools.partial(_with_row, value)
                yield changing(f"a row of {value}", [path], row, tries_derivative=True)
            whole = functools.partial(torch.full_like, fill_value=value)
            yield changing(f"only {value}", [path], whole, has_ties=True)


MASKS = VariantKind("masks", _masks, [FOR_AUDIT], covered_by="nonfinite")

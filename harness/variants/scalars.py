"""`scalars`: another number for each 1, by which a lost factor or step does not show."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from harness.variants.dtypes import FLOAT_DTYPES
from harness.variants.variant import FOR_STOCK, PATHS, CallArgs, Variant, VariantKind

_INTEGER, _FLOAT = 2, 2.5


def _make(args: CallArgs) -> Iterator[Variant]:
    ones = [path for path, x in args.leaves.items() if type(x) in (int, float) and x == 1]
    tensors = {path: args.tensors[path] for path in args.sample}
    ones += [path for path, x in tensors.items() if x.dtype in FLOAT_DTYPES and (x == 1).all()]
    floats = [path for path in ones if type(args.leaves[path]) is not int]
    if ones:  # An integer may be a dimension or a count, which eager then refuses.
        yield _variant(ones, _variant(floats) if floats and floats != ones else None)


def _variant(paths: Sequence[str], fallback: Variant | None = None) -> Variant:
    change, label = functools.partial(_changed, paths), f"other numbers than 1 for {PATHS}"
    return Variant(label, paths, change, fallback=fallback, is_guess=True)


def _changed(paths: Sequence[str], args: CallArgs) -> CallArgs:
    def other(one: Any) -> object:
        if isinstance(one, torch.Tensor):
            return one.new_empty_strided(one.shape, one.stride()).fill_(_FLOAT)
        return _INTEGER if type(one) is int else _FLOAT

    return args.replacing({path: other(args.leaves[path]) for path in paths})


SCALARS = VariantKind("scalars", _make, [FOR_STOCK])

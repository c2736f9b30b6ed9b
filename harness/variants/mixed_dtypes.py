"""`mixed_dtypes`: another dtype for one argument, as int32 indices or a float32 weight have."""

import functools
from collections.abc import Iterator, Sequence

import torch

from harness.variants.dtypes import DTYPES, FLOAT_DTYPES
from harness.variants.indices import INDEX_DTYPES
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind

_MOST_TENSORS = 3


def _make(args: CallArgs) -> Iterator[Variant]:
    tensors = {path: args.tensors[path] for path in args.sample}
    indices = [path for path, each in tensors.items() if each.dtype in INDEX_DTYPES]
    for dtype, other in (INDEX_DTYPES, INDEX_DTYPES[::-1]):
        own = [
            x
            for x in indices
            if tensors[x].dtype == dtype and tensors[x].to(other).equal(tensors[x])
        ]
        yield from (_cast([path], other) for path in own[:_MOST_TENSORS])
        if own[1:]:  # One template often serves them all.
            yield _cast(own, other)
    first, *others = [path for path, x in tensors.items() if x.dtype in FLOAT_DTYPES] or [""]
    half = torch.float16 if args.is_interpreted else torch.bfloat16
    for path in others[:_MOST_TENSORS]:
        yield _cast([path], half if tensors[path].dtype == torch.float32 else torch.float32)
    if others and tensors[first].dtype == torch.float32:
        activations = [x for x in (first, *others) if tensors[x].shape == tensors[first].shape]
        if len(activations) <= len(others):
            yield _cast(activations, half)


def _cast(paths: Sequence[str], dtype: torch.dtype) -> Variant:
    label = f"{str(dtype).removeprefix('torch.')} for only {PATHS}"
    return Variant(label, paths, functools.partial(_in, paths, dtype), tries_derivative=False)


def _in(paths: Sequence[str], dtype: torch.dtype, args: CallArgs) -> CallArgs:
    return args.replacing({path: args.tensors[path].to(dtype) for path in paths})


MIXED_DTYPES = VariantKind("mixed_dtypes", _make, [FOR_AUDIT], covered_by=DTYPES.word)

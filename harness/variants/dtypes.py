"""`dtypes`: the tensors that have the first floating one's dtype in each other, widest first."""

import functools
from collections.abc import Iterator

import torch

from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind

FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def _make(args: CallArgs) -> Iterator[Variant]:
    own = next((each.dtype for each in args.tensors.values() if each.dtype in FLOAT_DTYPES), None)
    paths = [path for path, tensor in args.tensors.items() if tensor.dtype == own]
    # To cast tensors that overlap would change the call.
    if own and {path for path in paths if args.tensors[path].numel()} <= set(args.movable):
        for dtype in (each for each in FLOAT_DTYPES if each != own):
            label = f"{str(dtype).removeprefix('torch.')} for {PATHS}"
            yield Variant(label, paths, functools.partial(_cast, own, dtype))


def _cast(old: torch.dtype, new: torch.dtype, args: CallArgs) -> CallArgs:
    tensors = {path: each.to(new) for path, each in args.tensors.items() if each.dtype == old}
    return args.replacing(
        {name: new for name, each in args.values.items() if each is old} | tensors
    )


DTYPES = VariantKind("dtypes", _make, [FOR_AUDIT])

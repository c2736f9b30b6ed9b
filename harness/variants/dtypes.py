"""`dtypes`: the tensors that have the first floating one's dtype in each other, widest first."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from harness._torch.pytree import tree_map
from harness._torch.tensors import is_plain
from harness.capture.frozen_args import with_tensors
from harness.capture.frozen_call import FrozenCall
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


def in_dtype(call: FrozenCall, dtype: torch.dtype, seed: int | None = None) -> FrozenCall:
    """Returns the call with all its narrower floating tensors in that dtype.

    With a seed, each element is off by as much as a rounding in its old dtype could make it.
    """
    generator = torch.Generator().manual_seed(seed or 0)

    def widen(value: object) -> object:
        if isinstance(value, torch.Tensor) and value.dtype in FLOAT_DTYPES:
            wide = value.to(torch.promote_types(value.dtype, dtype))
            if seed is None or not is_plain(value):
                return wide
            shares = torch.rand(value.shape, generator=generator, device="cpu").to(wide) - 0.5
            return wide * (1 + torch.finfo(call.autocast_dtype or value.dtype).eps * shares)
        return dtype if any(value is each for each in FLOAT_DTYPES[1:]) else value

    values = tree_map(
        widen,
        with_tensors(call.values, call.tensors().get),
        is_leaf=lambda x: isinstance(x, torch.Size),
    )
    return replace(call.with_values(values), autocast_dtype=None)

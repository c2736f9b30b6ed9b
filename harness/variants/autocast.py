"""`autocast`: the call under autocast, or without it if it was made under it."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from harness.variants.variant import FOR_AUDIT, CallArgs, Variant, VariantKind


def _make(args: CallArgs) -> Iterator[Variant]:
    dtypes = {each.dtype for each in args.tensors.values()}
    if args.autocast:
        yield Variant("without autocast", [], lambda each: replace(each, autocast=None))
    elif dtypes & {torch.float32, torch.bfloat16, torch.float16}:
        dtype = torch.float16 if torch.float16 in dtypes else torch.bfloat16
        yield Variant("under autocast", [], lambda each: replace(each, autocast=dtype))


AUTOCAST = VariantKind("autocast", _make, [FOR_AUDIT])

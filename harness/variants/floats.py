"""`floats`: other values for an argument that is a Python float."""

import functools
import math
from collections.abc import Iterator
from typing import cast

from harness.variants.variant import FOR_STOCK, PATHS, CallArgs, Variant, VariantKind

# Dynamo makes a float symbolic at its second value. Below 1, a probability stays one.
_FACTORS = (0.5, 0.25, 0.75)
_MOST = 8


def _make(args: CallArgs) -> Iterator[Variant]:
    paths = [path for path, x in args.leaves.items() if type(x) is float and math.isfinite(x)]
    for path in paths[:_MOST]:
        first, *later = (functools.partial(_scaled, path, factor) for factor in _FACTORS)
        yield Variant(f"other values of {PATHS}", [path], first, later, combines=True)


def _scaled(path: str, factor: float, args: CallArgs) -> CallArgs:
    return args.replacing({path: (cast(float, args.leaves[path]) or 1.0) * factor})


FLOATS = VariantKind("floats", _make, [FOR_STOCK])

"""`inner_sizes`: another size wherever one stands: in an activation, its weight and its bias."""

import functools
from collections.abc import Iterator

from harness.capture.frozen_args import Tensors
from harness.variants.resizing import (
    MOST_GROUPS,
    affordable,
    block_edges,
    in_place_of,
    is_untied,
    resizable,
)
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind


def _make(args: CallArgs) -> Iterator[Variant]:
    free = resizable(args)
    inner = (size for tensor in free.values() for size in reversed(tensor.shape[1:]) if size > 1)
    for size in list(dict.fromkeys(inner))[:MOST_GROUPS]:
        group = {path: tensor for path, tensor in free.items() if size in tensor.shape}
        yield from affordable(args, _in_place_of(args, group, size))


def is_free(args: CallArgs, group: Tensors, size: int) -> bool:
    """Returns whether nothing outside the group can count on that size."""
    known = {length for tensor in group.values() for length in tensor.shape}
    others = {x for path, each in args.tensors.items() if path not in group for x in each.shape}
    return is_untied(args, size) and others - known <= {1}


def _in_place_of(args: CallArgs, group: Tensors, size: int) -> Iterator[Variant]:
    is_valid = is_free(args, group, size)

    edges = block_edges(group, size, lambda tensor: tensor.shape.count(size))
    for new in sorted({1, size - 1, size + 1 + size % 2, *edges}):
        change = functools.partial(in_place_of, list(group), size, new)
        label = f"inner size {new} in place of {size} for {PATHS}"
        yield Variant(label, list(group), change, is_surely_valid=is_valid, size=new)


INNER_SIZES = VariantKind("inner_sizes", _make, [FOR_AUDIT], covered_by="sizes")

"""`sizes` and `empty`: other numbers of rows."""

import functools
from collections.abc import Iterator

from harness.variants.resizing import (
    LeadingGroup,
    affordable,
    block_edges,
    leading_groups,
    reshaped,
    tiled_to,
)
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind


def _other_sizes(args: CallArgs) -> Iterator[Variant]:
    for group in leading_groups(args):
        size = group.size
        sizes = {1, size - 1, 2 * size + 1, *block_edges(group.tensors, size, lambda _: 1)}
        news = sorted(sizes - {0, size})
        yield from affordable(args, (_with_rows(group, x, f"leading size {x}") for x in news))


def _no_rows(args: CallArgs) -> Iterator[Variant]:
    return (_with_rows(group, 0, "no rows") for group in leading_groups(args))


def _with_rows(group: LeadingGroup, new: int, words: str) -> Variant:
    paths = list(group.tensors)
    change = functools.partial(reshaped, paths, lambda x: tiled_to(x, [0], new), {group.size: new})
    # A later tensor may be a table, or have a scale for each block of the first.
    is_valid = group.is_untied and (group.is_everything or (group.is_first and new < group.size))
    return Variant(f"{words} for {PATHS}", paths, change, is_surely_valid=is_valid, size=new)


SIZES = VariantKind("sizes", _other_sizes, [FOR_AUDIT])
EMPTY = VariantKind("empty", _no_rows, [FOR_AUDIT], covered_by=SIZES.word)

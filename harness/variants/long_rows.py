"""`long_rows`: rows that are longer than a kernel's largest block."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from harness.variants.inner_sizes import INNER_SIZES, is_free
from harness.variants.resizing import in_place_of, leading_groups, reshaped, resizable, tiled_to
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind

_BLOCKS = (1 << 12, 1 << 16)  # Triton kernels commonly stop at the second.
_MOST_GROWN, _ROWS = 1 << 19, 2


def _make(args: CallArgs) -> Iterator[Variant]:
    if (first := next(iter(resizable(args).values()), None)) is None or first.shape[-1] < 2:
        return
    size, few = first.shape[-1], _with_few_rows(args)
    group = {path: each for path, each in resizable(few).items() if size in each.shape}
    for block in (each for each in _BLOCKS if each >= size):
        new = (block // size + 1) * size  # Whatever must divide the size still does.
        grown = (x.numel() * (new // size) ** x.shape.count(size) for x in group.values())
        if max(grown) <= _MOST_GROWN:
            change = functools.partial(_longer, list(group), size, new)
            variant = Variant(f"rows of {new} for {PATHS}", list(group), change, size=new)
            yield replace(
                variant, is_surely_valid=is_free(args, group, size), tries_derivative=False
            )


def _with_few_rows(args: CallArgs) -> CallArgs:
    group = next(leading_groups(args))
    if group.is_untied and group.size > _ROWS and all(x.dim() > 1 for x in group.tensors.values()):
        return reshaped(group.tensors, lambda x: tiled_to(x, [0], _ROWS), {}, args)
    return args


def _longer(paths: list[str], size: int, new: int, args: CallArgs) -> CallArgs:
    return in_place_of(paths, size, new, _with_few_rows(args))


LONG_ROWS = VariantKind("long_rows", _make, [FOR_AUDIT], covered_by=INNER_SIZES.word)

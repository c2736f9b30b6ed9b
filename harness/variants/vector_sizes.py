"""`vector_sizes`: rows that end before, at and after the end of a vector, and rows of one."""

import functools
from collections.abc import Iterator, Sequence

from harness.variants.resizing import MOST_GROWN, in_place_of, resizable
from harness.variants.values import with_zeros
from harness.variants.variant import FOR_STOCK, PATHS, CallArgs, Change, Variant, VariantKind

# A vector has 4 to 32 elements. torch compiles once for all sizes above 1, and once more for 1.
_SIZES = (31, 3, 32, 33, 1)


def _make(args: CallArgs) -> Iterator[Variant]:
    first = next(iter(resizable(args).values()), None)
    variant = None
    # The last size, or else one before it: a module's weights fix those that they meet.
    for size in reversed(dict.fromkeys(() if first is None else reversed(first.shape))):
        variant = _in_place_of(size, args, variant) or variant
    if variant:
        yield variant


def _in_place_of(size: int, args: CallArgs, fallback: Variant | None) -> Variant | None:
    group = {path: each for path, each in resizable(args).items() if size in each.shape}
    news = [
        new
        for new in _SIZES
        if new != size
        and all(
            x.numel() * (new / size) ** x.shape.count(size) <= max(MOST_GROWN, x.numel())
            for x in group.values()
        )
    ]
    if size == 1 or not news:  # A 1 is there to be broadcast.
        return None
    first, *later = (functools.partial(in_place_of, list(group), size, new) for new in news)
    # What is left after the last whole vector has code of its own, which must meet zeros too.
    later.append(functools.partial(_zeros_after, first, list(group)))
    label = f"other sizes than {size} for {PATHS}"
    return Variant(label, list(group), first, later, fallback=fallback, is_guess=True)


def _zeros_after(change: Change, paths: Sequence[str], args: CallArgs) -> CallArgs:
    return with_zeros(paths, change(args))


VECTOR_SIZES = VariantKind("vector_sizes", _make, [FOR_STOCK], covered_by="sizes")

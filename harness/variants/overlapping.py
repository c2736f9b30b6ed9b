"""`overlap`: another argument in the memory of a written one."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from harness.compare.overlap import span
from harness.variants.placing import new_buffer
from harness.variants.variant import FOR_STOCK, CallArgs, Variant, VariantKind

_MOST_PAIRS = 2


def _make(args: CallArgs) -> Iterator[Variant]:
    tensors = {path: x for path in args.movable if not (x := args.tensors[path]).requires_grad}
    order = list(tensors).index
    pairs = (
        (one, other)
        for one, other in itertools.permutations(tensors, 2)
        if one in args.written
        and (other not in args.written or order(one) < order(other))
        and (tensors[one].dtype, tensors[one].device)
        == (tensors[other].dtype, tensors[other].device)
    )
    for one, other in itertools.islice(pairs, _MOST_PAIRS):
        change = functools.partial(_overlapping, one, other)
        whole = Variant(
            f"`{other}` overlapping `{one}`", [one, other], functools.partial(change, 0)
        )
        if tensors[one].numel() == 1:
            yield whole
        else:  # Most of torch's ops refuse a partial overlap, and take a whole one.
            yield replace(whole, change=functools.partial(change, 1), fallback=whole)


def _overlapping(one: str, other: str, shift: int, args: CallArgs) -> CallArgs:
    written, read = args.tensors[one], args.tensors[other]
    buffer = new_buffer(written, max(span(written), span(read) + shift))
    second = buffer.as_strided(read.shape, read.stride(), shift).copy_(read)
    first = buffer.as_strided(written.shape, written.stride()).copy_(written)
    return args.replacing({one: first, other: second})


OVERLAP = VariantKind("overlap", _make, [FOR_STOCK])

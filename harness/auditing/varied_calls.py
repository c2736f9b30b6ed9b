"""Shows a frozen call to the variants, and freezes what they make of it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from harness.capture.frozen_args import with_tensors
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.compare.overlap import overlap
from harness.variants.resizing import in_place_of, is_untied, resizable
from harness.variants.variant import CallArgs, Variant

_MOST_PER_LIST = 2
_ELEMENTS, _ROWS = 1 << 13, 8  # Past these a call is large. The interpreter takes rows singly.


@dataclass(frozen=True)
class VariedCall:
    variant: Variant
    call: FrozenCall

    @classmethod
    def of(cls, given: FrozenCall, variant: Variant, args: CallArgs | None = None) -> VariedCall:
        new = variant.change(args or args_of(given))
        return cls(variant, replace(given.with_values(new.values), autocast_dtype=new.autocast))


def args_of(call: FrozenCall) -> CallArgs:
    tensors = call.tensors()
    movable = [
        path
        for path, tensor in tensors.items()
        if tensor.numel()
        and not any(overlap(tensor, other) for name, other in tensors.items() if name != path)
    ]
    by_argument: dict[str, list[str]] = {}
    for path in movable:
        by_argument.setdefault(argument_of(path), []).append(path)
    # A list's first tensors stand for the rest.
    sample = [path for each in by_argument.values() for path in each[:_MOST_PER_LIST]]
    values = with_tensors(call.values, tensors.get)
    return CallArgs(values, call.autocast_dtype, movable, sample, call.mutated, call.schema)


def with_fewer_rows(call: FrozenCall, is_interpreted: bool) -> FrozenCall | None:
    """Returns a large call cut down in all but its last dimension, where nothing ties the sizes."""
    args = cut = args_of(call)
    if not (path := next(iter(resizable(args)), None)):
        return None
    for size in dict.fromkeys(args.tensors[path].shape[:-1]):
        shape, shapes = cut.tensors[path].shape, [each.shape for each in cut.tensors.values()]
        is_large = math.prod(shape[:-1]) > _ROWS if is_interpreted else math.prod(shape) > _ELEMENTS
        new = next(each for each in itertools.count(3) if not any(each in x for x in shapes))
        group = {at: each for at, each in resizable(cut).items() if size in each.shape}
        others = (x for at, each in cut.tensors.items() if at not in group for x in each.shape)
        is_free = is_untied(cut, size) and all(each % size for each in others)
        if is_large and new < size != shape[-1] and is_free:
            cut = in_place_of(list(group), size, new, cut)
    return None if cut is args else call.with_values(cut.values)

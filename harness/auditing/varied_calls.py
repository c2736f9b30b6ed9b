"""Shows a frozen call to the variants, and freezes what they make of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from harness.capture.frozen_args import with_tensors
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.compare.overlap import overlap
from harness.variants.variant import CallArgs, Variant

_MOST_PER_LIST = 2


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

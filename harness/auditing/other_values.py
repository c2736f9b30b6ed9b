"""What shows a fault in a call whose values or dtypes are made up, and may be invalid."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from harness._torch.tensors import storage_bytes
from harness.auditing.varied_calls import VariedCall, args_of
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.compare.closeness import distance
from harness.compare.constants import SAME_CALL
from harness.compare.reruns import moved
from harness.compare.snapshot import GRADIENT, Call
from harness.compare.values import is_inexact, list_elements, widened
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.subjects.eager_op_call import EagerOpCall
from harness.variants.dtypes import in_dtype
from harness.variants.indices import INDEX_DTYPES
from harness.variants.placing import with_values

_OVERFLOW = (
    "Something overflows or cancels inside it. Subtract the maximum before exp, accumulate in "
    "float32, or take the mean out before squaring."
)


def _left_by(call: FrozenCall, function: Callable[..., Any] | None = None) -> Call:
    return EagerOpCall(call, "", function=function).calls[0]


def _floats(left: Call) -> dict[str, torch.Tensor]:
    found = ((path, left.after.numbers(path)) for path in left.after.views)
    return {path: widened(x) for path, x in found if x is not None and is_inexact(x.dtype)}


def _changed(varied: VariedCall) -> list[torch.Tensor]:
    call = varied.call
    views = (call.views[path] for path in varied.variant.paths if path in call.views)
    return [call.memory.values(each) for each in views if is_inexact(each.dtype)]


def check_nan(given: FrozenCall, varied: VariedCall, left: Call, may_widen: bool) -> Outcome:
    """Fails NaN where a wider dtype gives a number. Any other that the variant brings is noted."""
    call, results = varied.call, _floats(left)
    if not all(each.isfinite().all() for each in _changed(varied)):
        return Outcome()
    odd = [path for path, each in results.items() if each.isnan().any()]
    if not all(x.isfinite().all() for path, x in results.items() if not path.endswith(GRADIENT)):
        odd = [path for path in odd if not path.endswith(GRADIENT)]
    if not odd or all(x.isnan().any() for p, x in _floats(_left_by(given)).items() if p in odd):
        return Outcome()
    for dtype in (torch.float64, torch.float32) if may_widen else ():
        wide = _wider(given, call, dtype)
        for path in (x for x in odd if x in wide and wide[x].shape == results[x].shape):
            limit = torch.finfo(left.after.views[path].dtype).max
            if (mask := results[path].isnan() & (wide[path].abs() <= limit)).any():
                name = str(dtype).removeprefix("torch.")
                lines = list_elements(path, mask, wide[path], results[path], sides=(name, "op"))
                what = f"gives NaN in `{path}` for finite arguments, and a number in {name}"
                return Outcome([breach(call, rules.NAN, path, what, _OVERFLOW, *lines)])
    return Outcome(notes=[f"NaN in `{odd[0]}`"])


def _wider(given: FrozenCall, call: FrozenCall, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Returns the op's results in that dtype, if it is seen to take the given call in it."""
    with suppress(UserCodeError):
        own, wide = (_floats(_left_by(each)) for each in (given, in_dtype(given, dtype)))
        if all(path in wide and distance(x, wide[path]) <= SAME_CALL for path, x in own.items()):
            return _floats(_left_by(in_dtype(call, dtype)))
    return {}


def swallowed_nan(varied: VariedCall, expected: Call, actual: Call) -> Iterator[Finding]:
    """Finds NaN that is lost without a trace. A kernel that skips masked work may spread less."""
    spoilt = [
        [
            path
            for path, each in _floats(left).items()
            if (path not in varied.call.views or path in varied.call.mutated)
            and not path.endswith(GRADIENT)
            and each.isnan().any()
        ]
        for left in (expected, actual)
    ]
    if any(each.isnan().any() for each in _changed(varied)) and spoilt[0] and not spoilt[1]:
        what = (
            f"does not agree with its reference: it loses NaN, which `{spoilt[0][0]}` should have"
        )
        remedy = (
            "A comparison with NaN is false, and fmax and fmin drop it. Pass it on, as torch does."
        )
        found = breach(varied.call, rules.REFERENCE, spoilt[0][0], what, remedy)
        yield replace(found, kind=rules.REFERENCE, observed="nan")


def misread(given: FrozenCall, varied: VariedCall) -> Iterator[Finding]:
    """Finds an argument whose bytes the kernel takes for the dtype of the given call."""
    call, own = varied.call, _left_by(replace(varied.call, grads=()))
    args, casts, raws = args_of(call), {}, {}
    for path in varied.variant.paths:
        tensor, old = args.tensors[path], given.views[path].dtype
        if path in call.mutated or tensor.dtype.itemsize < old.itemsize:
            return  # It would read past the end, which the guard pages show.
        casts[path] = tensor.to(old)
        raws[path] = (
            storage_bytes(tensor.contiguous()).view(old)[: tensor.numel()].view(tensor.shape)
        )
    with suppress(UserCodeError):
        # Those bytes may be no valid argument, so they are tried only if something is amiss.
        if _are_unlike(own, _with(call, casts)) and not any(moved(own, _with(call, raws))):
            path, old = next(iter(raws.items()))[0], next(iter(raws.values())).dtype
            what = f"reads the bytes of `{path}` as {old}, though it is {call.views[path].dtype}"
            remedy = "Dispatch on its dtype, convert it, or refuse it."
            yield breach(call, rules.MISREAD, argument_of(path), what, remedy)


def _are_unlike(one: Call, other: Call) -> bool:
    """Returns whether some values differ by more than another dtype explains."""
    pairs = ((one.after.numbers(path), other.after.numbers(path)) for path in one.after.views)
    return any(
        distance(x, y) > (SAME_CALL if is_inexact(x.dtype) else 0)
        for x, y in pairs
        if x is not None and y is not None
    )


def _with(call: FrozenCall, tensors: dict[str, torch.Tensor], function: Any = None) -> Call:
    changed = call.with_values(args_of(call).replacing(tensors).values)
    return _left_by(replace(changed, grads=()), function)


def is_meant(given: FrozenCall, varied: VariedCall, reference: Callable[..., Any]) -> Outcome[bool]:
    """Returns whether the reference gives the made-up value a meaning. Raises UserCodeError.

    It does not if it ignores the argument, or if it counts a padding index from the end.
    """
    call, variant = varied.call, varied.variant
    own = _with(call, {}, reference)
    if not any(moved(own, _with(given, {}, reference))):
        return Outcome(value=False)
    if (padding := variant.padding) is not None and padding < 0:
        indices = call.memory.values(call.views[variant.paths[0]])
        sizes = {size for view in call.views.values() for size in view.shape}
        for size in {*sizes, *(each for each in call.values.values() if type(each) is int)}:
            wrapped = with_values(indices, indices.where(indices != padding, size + padding))
            with suppress(UserCodeError):
                if size + padding >= 0 and not any(
                    moved(own, _with(call, {variant.paths[0]: wrapped}, reference))
                ):
                    return Outcome(value=False)
    return Outcome(value=True)


def overwrites_at_repeats(
    given: FrozenCall, varied: VariedCall, reference: Callable[..., Any]
) -> bool:
    """Returns whether the variant repeats an index at which the last write wins.

    No kernel need keep that order. It shows as a reference that minds the order of the rows only
    in the variant.
    """
    call = varied.call
    for path in (x for x in varied.variant.paths if x in call.views and x in given.views):
        indices = call.memory.values(view := call.views[path])
        if view.dtype in INDEX_DTYPES and view.shape and len(indices.unique()) < indices.numel():
            with suppress(UserCodeError):
                return _minds_order(call, path, reference) and not _minds_order(
                    given, path, reference
                )
    return False


def _minds_order(call: FrozenCall, path: str, reference: Callable[..., Any]) -> bool:
    tensors = args_of(call).tensors
    rows = {at: x.flip(0) for at, x in tensors.items() if x.shape[:1] == tensors[path].shape[:1]}
    own, other = (_floats(_with(call, each, reference)) for each in ({}, rows))
    return any(
        min(distance(x, other[at]), distance(x, other[at].flip(0))) > SAME_CALL / 5
        for at, x in own.items()
        if at in other
    )

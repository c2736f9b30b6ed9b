"""Finds the elements that a kernel skips at some sizes, as `n // BLOCK` blocks do."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch

from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import is_plain, storage_bytes
from harness.auditing.varied_calls import VariedCall
from harness.capture.frozen_args import Tensors
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.compare.values import differing, has_arithmetic, is_inexact, widened
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import Forward, argument_path

_REMEDY = (
    "Round the number of blocks up and mask the last, or refuse the sizes that the kernel cannot "
    "handle."
)


def check_tails(given: FrozenCall, varied: VariedCall) -> Outcome:
    """Checks that the kernel reaches at the other size what it reaches in the given call."""
    # A softmax or a norm over so few elements may well not depend on them.
    if not varied.variant.is_surely_valid or (varied.variant.size or 0) < 3:
        return Outcome()
    try:
        before, after = (_results(each) for each in (given, varied.call))
        if before.keys() != after.keys() or not _follow(before, after, given, varied):
            return Outcome()
        new = [
            x
            for x in _skipped(varied.call, varied.variant.paths)
            if x not in _skipped(given, varied.variant.paths)
        ]
    except UserCodeError as error:
        text = f"Whether {given.name} skips elements at some sizes was not checked: with a large"
        return Outcome([], [Unchecked("contract", f"{text} last element, it raises {error}")])
    return Outcome(
        [breach(varied.call, rules.TAIL, "", f"{x} at some sizes", _REMEDY) for x in new[:1]]
    )


def _follow(before: Tensors, after: Tensors, given: FrozenCall, varied: VariedCall) -> bool:
    """Whether the results' sizes stay or follow. Pooling drops a tail by design."""
    changes = {
        pair
        for path in varied.variant.paths
        for pair in zip(given.views[path].shape, varied.call.views[path].shape, strict=True)
    }
    is_slightly_larger = any(old < new < 2 * old for old, new in changes)
    if is_slightly_larger and all(each.shape == after[path].shape for path, each in before.items()):
        return False  # A window may not have been filled yet.
    kept = {1, *(size for view in varied.call.views.values() for size in view.shape)}
    gone = {old for old, _ in changes} - kept
    if any(gone & set(each.shape) for each in after.values()):
        return False  # A window of a fixed size, as in `x[..., :8]`.
    return all(
        each.dim() == after[path].dim()
        and all(
            x == y or (x, y) in changes for x, y in zip(each.shape, after[path].shape, strict=True)
        )
        for path, each in before.items()
    )


def _results(call: FrozenCall, values: Tensors | None = None, garbage: int = 0) -> Tensors:
    def fill(tensor: torch.Tensor) -> None:
        storage_bytes(tensor).fill_(garbage & 1 if tensor.dtype == torch.bool else garbage)

    results = Forward.of(call, EveryOp(fill=fill), values=values).results(call.mutated)
    return {
        path: each.detach()
        for path, each in results.items()
        if isinstance(each, torch.Tensor) and is_plain(each) and has_arithmetic(each.dtype)
    }


def _skipped(call: FrozenCall, resized: Sequence[str]) -> list[str]:
    plain, found = _results(call), []
    shapes = {call.views[path].shape for path in resized}
    for path, each in _results(call, garbage=0x41).items():
        if tuple(each.shape) in shapes and not _same(each, plain[path]):
            found.append(f"leaves a part of `{path}` unwritten")
    if Forward.of(call).has_drawn:  # Dropout skips elements by chance.
        return found
    floats = [
        x for x in resized if (dtype := call.views[x].dtype).is_floating_point and is_inexact(dtype)
    ]
    read = [path for path in floats if path not in call.mutated]
    if read and plain and _ignores_last(call, read, plain):
        found.append(f"ignores the last element of `{read[0]}`")
    for path in (path for path in floats if path in call.mutated):
        # Rounding can swallow a small update of a large number, but not one of zero.
        starts = [_with_last(call, [path], sign) for sign in (1, -1, 0)]
        ends = [_results(call, {path: each[path].clone()})[argument_path(path)] for each in starts]
        if all(_last(end) == _last(start[path]) for start, end in zip(starts, ends, strict=True)):
            found.append(f"does not write the last element of `{path}`")
    return found


def _ignores_last(call: FrozenCall, paths: Sequence[str], plain: Tensors) -> bool:
    def shows(sign: float) -> bool:
        moved = _results(call, _with_last(call, paths, sign))
        return not all(_same(moved[path], plain[path]) for path in plain)

    if shows(1) or shows(-1):
        return False
    with suppress(UserCodeError):  # It may refuse NaN.
        return not shows(math.nan)  # Only NaN survives a weight that has underflowed to zero.
    return True


def _with_last(call: FrozenCall, paths: Sequence[str], sign: float) -> Tensors:
    """Returns these arguments, each ending in `sign` times a number far beyond its others."""
    tensors = {path: each for path, each in call.tensors().items() if path in paths}
    for each in tensors.values():
        largest = float(widened(each).abs().nan_to_num(0, 0).max())
        each[(-1,) * each.dim()] = sign * min(64 * largest + 1, torch.finfo(each.dtype).max)
    return tensors


def _last(tensor: torch.Tensor) -> float:
    return float(tensor[(-1,) * tensor.dim()])


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and not differing(one, other, 0, 0).any()

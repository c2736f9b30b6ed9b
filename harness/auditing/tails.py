"""Finds the elements that a kernel skips at some sizes, as `n // BLOCK` blocks do.

Unwritten memory in a result is a fault. That an element should count is a guess at the op's intent,
since pooling drops a tail by design, so that is only listed.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from harness._torch.tensors import is_plain
from harness.auditing.varied_calls import VariedCall
from harness.capture.filling import with_garbage
from harness.capture.frozen_args import Tensors
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.compare.values import differing, has_arithmetic, widened
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import Forward, argument_path
from harness.variants.dtypes import FLOAT_DTYPES

_REMEDY = (
    "Round the number of blocks up and mask the last, or refuse the sizes that the kernel cannot "
    "handle."
)


def check_tails(given: FrozenCall, varied: VariedCall, lists_guesses: bool) -> Outcome:
    """Checks that the kernel reaches at the other size what it reaches in the given call."""
    call, paths, found = varied.call, varied.variant.paths, Outcome()
    plain = _results(call)
    sizes = {size for view in call.views.values() for size in view.shape}
    guesses = []
    for path in _unwritten(call, plain):
        if path not in _unwritten(given, _results(given)):
            what = f"leaves a part of `{path}` unwritten at some sizes"
            if set(plain[path].shape) <= sizes:
                return Outcome([breach(call, rules.TAIL, "", what, _REMEDY)])
            guesses.append(what)  # It has sizes of its own, so that part may be padding.
    # A softmax or a norm over fewer than three elements may well not depend on them.
    if lists_guesses and (varied.variant.size or 0) > 2:
        skipped = _skipped(call, paths, plain)
        guesses += [x for x in skipped if x not in _skipped(given, paths, _results(given))]
    for each in guesses[:1]:
        text = f"{call.name} {each}. Only a reference can tell whether that is meant."
        found.unchecked.append(Unchecked("contract", text))
    return found


def _results(call: FrozenCall, values: Tensors | None = None, garbage: int = 0) -> Tensors:
    results = Forward.of(call, with_garbage(garbage), values=values).results(call.mutated)
    return {
        path: each.detach()
        for path, each in results.items()
        if isinstance(each, torch.Tensor) and is_plain(each) and has_arithmetic(each.dtype)
    }


def _unwritten(call: FrozenCall, plain: Tensors) -> list[str]:
    dirty = _results(call, garbage=0x41)
    return [path for path in plain if path in dirty and not _same(dirty[path], plain[path])]


def _skipped(call: FrozenCall, resized: Sequence[str], plain: Tensors) -> Iterator[str]:
    floats = [path for path in resized if call.views[path].dtype in FLOAT_DTYPES]
    read = [path for path in floats if path not in call.mutated]

    def shows(last: float) -> bool:
        with suppress(UserCodeError):  # It may refuse NaN.
            moved = _results(call, _with_last(call, read, last))
            return not all(path in moved and _same(moved[path], plain[path]) for path in plain)
        return False

    if Forward.of(call).has_drawn:
        return
    if read and plain and not any(map(shows, (math.nan, 1, -1))):
        yield f"ignores the last element of `{read[0]}` at some sizes"
    for path in (path for path in floats if path in call.mutated):
        if _last(plain[argument_path(path)]) == _last(call.memory.values(call.views[path])):
            yield f"does not change the last element of `{path}` at some sizes"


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

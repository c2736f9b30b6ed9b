"""Calls an op again and again, and tells a race from random numbers and from state."""

import contextvars
import functools
import math
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from harness._torch.ops.library import is_tagged_random
from harness._torch.triton.interpreter import has_launched
from harness.auditing.eager_trials import eager_trial
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.compare.constants import UNORDERED_ADDS, few_steps, growth
from harness.compare.reruns import moved
from harness.compare.snapshot import Call
from harness.compare.values import differing, is_inexact, list_elements, widened
from harness.execute.choosing import safest_executor
from harness.execute.trials import run_trial
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.subjects.eager_op_call import Forward

_T = TypeVar("_T")
# With 48 calls, a race in one call of ten is missed once in 150 times.
FEW_CALLS, CALLS, CALLS_IN_DOUBT = 12, 48, 400
_LEAST_CALLS, _SECONDS_FOR_A_CALL, _THREADS = 3, 0.005, 4
_REMEDY = (
    "It draws none of torch's random numbers. Look for threads that write one element, a missing "
    "barrier, and memory that is read before it is written. An op that draws its own needs the tag "
    "torch.Tag.nondeterministic_seeded."
)


@dataclass(frozen=True)
class Repeated:
    calls: int
    why_unlike: str = ""  # Why its values cannot be compared, in words that follow its name.
    digest: int = 0  # Of all that the calls have left.


def repeat(call: FrozenCall, most: int = CALLS) -> Outcome[Repeated]:
    """Makes the call so many times, or fewer if it is slow. A finding is a race, or else state."""
    return _with_threads(functools.partial(_repeat, call, most, most * _SECONDS_FOR_A_CALL))


def is_state(call: FrozenCall, calls: int) -> bool:
    """Returns whether two new processes see the very same differences, as no race would have it."""
    task = functools.partial(
        _with_threads, functools.partial(_repeat, call, max(calls, CALLS), math.inf)
    )
    runs = []
    for _ in range(2):
        safest_executor().close()
        runs.append(run_trial(eager_trial(call, task, builds=False)))
    return all(each.findings for each in runs) and runs[0].value == runs[1].value


def is_steady(call: FrozenCall, reference: Callable[..., Any]) -> Outcome[bool]:
    runs = (Forward.of(replace(call, grads=()), function=reference) for _ in range(2))
    return Outcome(value=not any(moved(*(each.record(call.mutated) for each in runs))))


def race(call: FrozenCall, *evidence: str) -> Finding:
    what = "has a race, or uses unwritten memory: it gives other values from call to call"
    return breach(call, rules.RACE, "", what, _REMEDY, *evidence)


def _with_threads(task: Callable[[], _T]) -> _T:
    """A fork has lost its OpenMP threads, but each new thread starts a team of its own."""
    if torch.get_num_threads() > 1 or has_launched():
        return task()

    def run() -> _T:
        torch.set_num_threads(_THREADS)
        try:
            return task()
        finally:
            torch.set_num_threads(1)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()


def _repeat(call: FrozenCall, most: int, seconds: float) -> Outcome[Repeated]:
    end, digest, unlike = time.monotonic() + seconds, 0, list[list[str]]()
    first, calls = Forward.of(call).record(call.mutated), 1
    is_random = first.has_drawn or (
        not isinstance(call.op, FunctionOp) and is_tagged_random(call.op)
    )
    # The interpreter runs one program after another.
    least, most = (2, 2) if has_launched() else (_LEAST_CALLS, most)
    while calls < least or (calls < most and time.monotonic() < end):
        other, calls = Forward.of(call).record(call.mutated), calls + 1
        for path in moved(first, other):
            if (view := other.after.view(path)) and view.fits(other.after.storage(view)):
                data = other.after.bytes(view).contiguous().cpu().numpy().tobytes()
                digest = zlib.crc32(f"{calls}".encode() + data, digest)
            if not (lines := list(_beyond_order(call, first, other, path))):
                continue
            if is_random or _is_reordered(first, other, path):
                why = "gives other values each time" if is_random else "orders its results anew"
                return Outcome(value=Repeated(calls, why))
            unlike.append(lines)
            break
    if not unlike:
        return Outcome(value=Repeated(calls))
    evidence = f"{len(unlike)} of {calls} calls differ from the first, beyond the order of a sum."
    return Outcome([race(call, evidence, *unlike[0])], value=Repeated(calls, "", digest))


def _beyond_order(call: FrozenCall, first: Call, other: Call, path: str) -> Iterator[str]:
    """Yields lines on what differs by more than atomic adds, which have no order, can do."""
    one, two = first.after.numbers(path), other.after.numbers(path)
    if one is None or two is None or one.shape != two.shape:
        yield f"`{path}` differs."
        return
    views = [view for view in call.views.values() if is_inexact(view.dtype) and not view.is_empty]
    rtol = atol = 0.0
    if is_inexact(one.dtype):
        dtypes = [one.dtype, call.autocast_dtype or one.dtype, *(x.dtype for x in views)]
        terms = max((math.prod(each.shape) for each in views), default=1) / one.numel()
        coarsest = max(few_steps(x)[0] for x in dtypes if x.itemsize > 1 or x == one.dtype)
        # A long sum is kept in float32, or else is too rough to tell from a race.
        longer = growth(int(terms)) * min(coarsest, few_steps(torch.float32)[0])
        rtol = max(UNORDERED_ADDS * longer, UNORDERED_ADDS / 2 * coarsest)
        sizes = [_size(call.memory.values(x)) * math.sqrt(terms) for x in views if terms > 1]
        atol = rtol * max([_size(one), *sizes])  # Its terms may cancel.
    elif views and one.element_size() == 1 and one.dtype != torch.bool:
        atol = 1  # Such a sum, quantised.
    if (mask := differing(one, two, rtol, atol)).any():
        yield from list_elements(path, mask, one, two, sides=("first call", "later call"))


def _size(values: torch.Tensor) -> float:
    sizes = widened(values).abs()
    return float(sizes[sizes.isfinite()].mean().nan_to_num(0))


def _is_reordered(first: Call, other: Call, path: str) -> bool:
    """Threads that append to one list give the same indices in another order."""
    one, two = first.after.numbers(path), other.after.numbers(path)
    if one is None or two is None or one.shape != two.shape or is_inexact(one.dtype):
        return False
    return widened(one).flatten().sort().values.equal(widened(two).flatten().sort().values)

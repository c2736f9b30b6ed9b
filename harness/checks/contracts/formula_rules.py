"""What a backward formula must do, besides being the derivative."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from harness._torch.autograd import RawGradient, watch_formulas
from harness._torch.ops.definitions import has_backward_formula
from harness._torch.ops.library import Op, is_composite
from harness._torch.pytree import plain_tensors
from harness._torch.tensors import is_plain
from harness.capture.backward import BackwardError
from harness.capture.frozen_args import Tensors
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import rules
from harness.checks.contracts.examining import InnerCalls
from harness.checks.contracts.rules import breach
from harness.checks.judge import judge
from harness.checks.policies import SAME_GRADIENTS
from harness.compare.snapshot import Snapshot, unstable_bytes
from harness.compare.tolerance import Tolerance
from harness.model.errors import first_line, show_frames
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import (
    Cotangents,
    EagerOpCall,
    Forward,
    among,
    random_cotangents,
)
from harness.subjects.subject import Subject
from harness.system.origins import Origin, frames_of
from harness.variants.layouts import LAYOUTS, laid_out
from harness.variants.placing import new_buffer
from harness.variants.variant import listed

_MOST_ALONE = 4  # Of the results, and of the arguments, that are tried by themselves.
_ANY_LAYOUT = (
    "Autograd chooses that layout, not the caller: `.sum()` gives an expanded gradient, and "
    "`cat` a strided one. Call .contiguous() on it."
)


def may_have_formula(op: Op | FunctionOp) -> bool:
    return isinstance(op, FunctionOp) or is_composite(op) or has_backward_formula(op)


def missing_formula(call: FrozenCall) -> Iterator[Finding]:
    if call.grads and not may_have_formula(call.op) and Forward.of(call).roots:
        yield breach(
            call,
            rules.NO_FORMULA,
            "",
            f"has no backward formula, though `{call.grads[0]}` requires grad",
            "Register one with torch.library.register_autograd.",
            "A backward pass through it raises, or silently gives no gradient once compiled.",
        )


def raised(call: FrozenCall, error: BackwardError, rule: str, when: str = "") -> Finding:
    cause = error.error
    where = show_frames(frames_of(cause, Origin.TORCH)[-1:])
    headline = f"has a backward pass that raises{when}: {first_line(cause)}"
    remedy = _ANY_LAYOUT if rule == rules.COTANGENT else "Let it take whatever the forward takes."
    return breach(call, rule, "raises", headline, remedy, *where)


def is_on_purpose(error: BaseException) -> bool:
    """Whether the user's code refuses by a statement of its own, or for want of a kernel."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_own = last in frames_of(error, Origin.TORCH) and (last.line or "").startswith("raise")
    is_checked = isinstance(error, AssertionError) or last.name.startswith("_check")
    return is_own or is_checked or isinstance(error, NotImplementedError)


def check_formula(call: FrozenCall) -> Outcome:
    """Checks what one backward pass returns, and what it writes. Raises UserCodeError."""
    outcome = Outcome(list(_formula_breaches(call)))
    try:
        outcome.findings[:0] = _overwritten_saves(call)
    except UserCodeError as error:
        text = f"What the formula of {call.name} does to saved tensors was not checked: under hooks"
        outcome.unchecked.append(Unchecked("gradient", f"{text} on them, it raises {error}"))
    return outcome


def _overwritten_saves(call: FrozenCall) -> list[Finding]:
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each):
        forward = Forward.of(call)
        named = {f"its `{p}`": each for p, each in forward.results(call.views).items()}
        known = {x.untyped_storage() for x in plain_tensors(named)}
        others = [x for x in saved if is_plain(x) and x.untyped_storage() not in known]
        named |= {f"its saved tensor {at}": x for at, x in enumerate(others)}
        before = Snapshot.of(named.items())
        forward.backward(random_cotangents(forward.roots))
    changed = list(unstable_bytes([before, Snapshot.of(named.items())]))
    victim = "a second backward pass, or another user"
    return [_overwrites(call, rules.SAVED, " and ".join(changed), victim)] if changed else []


def _formula_breaches(call: FrozenCall) -> Iterator[Finding]:
    forward, raw = Forward.of(call), list[RawGradient]()
    yield from _unmarked_writes(forward)
    watch_formulas(forward.roots.values(), raw.append)
    cotangents = random_cotangents(forward.roots)
    before = Snapshot.of(cotangents.items())
    forward.backward(cotangents)
    if paths := list(unstable_bytes([before, Snapshot.of(cotangents.items())])):
        what = f"the incoming gradient of {listed(paths)}"
        yield _overwrites(call, rules.INCOMING, what, "the other branch of a residual sum")
    for each in raw:
        yield from _misfit(forward, each)


def _overwrites(call: FrozenCall, rule: str, what: str, victim: str) -> Finding:
    headline = f"has a backward formula that overwrites {what}"
    evidence = f"Whatever else holds that memory gets other values, such as {victim}."
    return breach(call, rule, "", headline, "Write to a new tensor.", evidence)


def _unmarked_writes(forward: Forward) -> Iterator[Finding]:
    call = forward.call
    marked = set(map(id, forward.roots.values()))
    if isinstance(call.op, FunctionOp) and call.op.autograd_class:
        for path in set(call.mutated) & set(call.grads):
            if id(forward.tensors[path]) not in marked:
                yield breach(
                    call,
                    rules.UNMARKED_WRITE,
                    argument_of(path),
                    f"writes to `{path}`, which requires grad, and does not mark it as dirty",
                    "Work on a copy, or call ctx.mark_dirty on it and return it.",
                    "Its later users, and an op that has saved it, get other values.",
                )


def _misfit(forward: Forward, gradient: RawGradient) -> Iterator[Finding]:
    """Finds a gradient that autograd must sum or cast, other than for a broadcast or promotion."""
    call = forward.call
    path = next((p for p, leaf in forward.leaves.items() if leaf is gradient.leaf), None)
    if path is None:
        return
    others = [*forward.tensors.values(), *forward.roots.values()]
    dtypes = {call.autocast_dtype, *(each.dtype for each in others)}
    dtypes |= {torch.float32} if gradient.wanted_dtype.itemsize < 4 else set()
    shapes = {tuple(each.shape) for each in others}
    for each in others:
        with suppress(RuntimeError):
            shapes.add(tuple(torch.broadcast_shapes(each.shape, gradient.wanted_shape)))
    is_broadcast = any(
        len(shape) == len(gradient.shape)
        and all(size in (1, whole) for size, whole in zip(gradient.shape, shape, strict=True))
        for shape in shapes
    )
    for what, is_fair, has, wanted, fix in (
        ("shape", is_broadcast, [*gradient.shape], [*gradient.wanted_shape], "sums"),
        ("dtype", gradient.dtype in dtypes, gradient.dtype, gradient.wanted_dtype, "casts"),
    ):
        if not is_fair:
            headline = f"has a backward formula that gives `{path}` a gradient of {what} {has}"
            evidence = f"The argument's is {wanted}. Autograd silently {fix} it to fit."
            remedy = f"Return the argument's own {what}."
            yield breach(call, rules.MISFIT, f"{path} {what}", headline, remedy, evidence)


def inner_breaches(call: FrozenCall, in_any_layout: bool) -> list[Finding]:
    """The contracts of the ops that the backward pass calls."""
    inner = InnerCalls()
    for word, cotangents in [("contiguous", random_cotangents), *_layouts()][
        : None if in_any_layout else 1
    ]:
        inner.caller = f"the backward pass of {call.name}, when the incoming gradient is {word}"
        forward = Forward.of(call)
        with suppress(BackwardError):  # That is reported by itself.
            replace(forward, mode=inner.mode()).backward(cotangents(forward.roots))
    return inner.breaches()


def cotangent_breaches(call: FrozenCall, tolerance: Tolerance) -> Iterator[Finding]:
    """Tries other layouts of the incoming gradients, none for some results, and fewer asked for."""
    roots, wrong = Forward.of(call).roots, dict[str, list[Finding]]()
    for word, cotangents in _layouts():
        if all(each.is_contiguous() for each in cotangents(roots).values()) and word != "offset":
            continue
        dense = _mapped(cotangents, lambda each: each.new_empty(each.shape).copy_(each))
        sides = EagerOpCall(call, "contiguous", dense), EagerOpCall(call, word, cotangents)
        when = " if the incoming gradient is not contiguous"
        wrong[word] = list(_compared(call, sides, tolerance, rules.COTANGENT, when, _ANY_LAYOUT))
    for first in rules.distinct(each for found in wrong.values() for each in found):
        words = [
            word for word, found in wrong.items() if first.identity in (x.identity for x in found)
        ]
        yield replace(first, details=[f"seen with one that is: {', '.join(words)}", *first.details])
    for root in list(roots)[: _MOST_ALONE * (len(roots) > 1)]:
        zeros = EagerOpCall(call, "with zeros", _only(root, is_missing=False))
        sides = zeros, EagerOpCall(call, "with none", _only(root, is_missing=True))
        remedy = "A result that nothing uses may have None as its gradient."
        when = f" if only `{root}` is used"
        yield from _compared(call, sides, tolerance, rules.MISSING, when, remedy)
    for path in call.grads[: _MOST_ALONE * (len(call.grads) > 1)]:
        alone = replace(call, grads=(path,))
        if reached := Forward.of(alone).roots:
            cotangents = among(reached)
            sides = (
                EagerOpCall(call, "with all", cotangents),
                EagerOpCall(alone, "alone", cotangents),
            )
            when, remedy = f" if only `{path}` requires grad", "See to ctx.needs_input_grad."
            yield from _compared(call, sides, tolerance, rules.NEEDS, when, remedy)


def _compared(
    call: FrozenCall,
    sides: tuple[Subject, Subject],
    tolerance: Tolerance,
    rule: str,
    when: str,
    remedy: str,
) -> Iterator[Finding]:
    try:
        for found in judge(*sides, SAME_GRADIENTS, tolerance).findings[:1]:
            headline = f"has a backward formula that silently gives other gradients{when}"
            yield breach(
                call, rule, "values", headline, remedy, f"{found.headline}:", *found.details
            )
    except BackwardError as error:
        yield replace(raised(call, error, rule, when), remedy=remedy)


def _layouts() -> Iterator[tuple[str, Cotangents]]:
    def in_layout(word: str) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda each: each if (moved := laid_out(each, word)) is None else moved

    for word in LAYOUTS:
        yield word, _mapped(random_cotangents, in_layout(word))
    yield "expanded", _mapped(random_cotangents, lambda each: _expanded(each, each.dim()))
    yield "expanded in its last dimension", _mapped(random_cotangents, lambda x: _expanded(x, 1))


def _expanded(cotangent: torch.Tensor, dimensions: int) -> torch.Tensor:
    """Expands it, in memory that a kernel which takes it for dense can read without harm."""
    if not cotangent.dim():
        return cotangent
    first = cotangent
    for dimension in range(-dimensions, 0):
        first = first.narrow(dimension, 0, 1)
    buffer = new_buffer(cotangent, cotangent.numel())
    return buffer[: first.numel()].view(first.shape).copy_(first).expand(cotangent.shape)


def _mapped(cotangents: Cotangents, change: Callable[[torch.Tensor], torch.Tensor]) -> Cotangents:
    return lambda roots: {p: change(x) if x.numel() else x for p, x in cotangents(roots).items()}


def _only(root: str, is_missing: bool) -> Cotangents:
    def cotangents(roots: Tensors) -> Tensors:
        drawn = random_cotangents(roots)
        zeros = {} if is_missing else {path: torch.zeros_like(x) for path, x in drawn.items()}
        return zeros | {root: drawn[root]}

    return cotangents

"""The eager checks of one call, each as a task that may take its process down."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from harness._torch.isolation import isolated
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.triton.interpreter import has_launched, interpreting_triton
from harness.auditing.tails import check_tails
from harness.auditing.varied_calls import VariedCall
from harness.capture.backward import BackwardError
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import formula_rules, rules
from harness.checks.contracts.derivative import check_derivative
from harness.checks.contracts.examining import examine
from harness.checks.contracts.rules import breach
from harness.checks.judge import judge
from harness.checks.policies import SAME_VALUES
from harness.checks.reference import ReferenceRaisedError, check_op_reference
from harness.compare.snapshot import GRADIENT, unstable_bytes
from harness.compare.tolerance import Tolerance
from harness.execute.trials import Trial
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import EagerOpCall, Forward, random_cotangents
from harness.variants.dtypes import DTYPES
from harness.variants.pieces import PIECES
from harness.variants.variant import listed

_T = TypeVar("_T")


def eager_trial(call: FrozenCall, task: Callable[[], Outcome[_T]], where: str = "") -> Trial[_T]:
    """Makes a trial of a check of the call. If the op raises in it, the trial is refused."""
    return Trial(functools.partial(_in_eager, call, task), functools.partial(_death, call, where))


def _in_eager(call: FrozenCall, task: Callable[[], Outcome[_T]]) -> Outcome[_T]:
    with (
        isolated(),
        torch.compiler.set_stance("force_eager"),
        interpreting_triton(call.device) as triton,
    ):
        warnings.simplefilter("ignore")  # Each of dozens of calls would repeat them.
        try:
            outcome = task()
        except UserCodeError as error:
            outcome = Outcome.refused(error)
    if triton.unsound:
        return Outcome.not_checked(f"{triton.unsound}, so this needs a GPU")
    if not outcome.reason:
        outcome.findings += map(rules.triton_overrun, sorted(triton.overruns))
    return outcome


def _death(call: FrozenCall, where: str, how: str) -> Finding:
    remedy = "Check the arguments, and raise for those that the kernel cannot handle."
    return breach(call, rules.DEATH, where, f"takes its process down{where}: it {how}", remedy)


@dataclass(frozen=True)
class Examined:
    written: list[str]  # The arguments that a function is seen to write.
    is_interpreted: bool  # Whether it launches Triton kernels on the CPU.
    traced_ops: int  # How many a compiler would see.


def examine_given(call: FrozenCall) -> Outcome[Examined]:
    call = call.writing(written := call.seen_writes())
    found = examine(call)
    if not {each.code for each in found} & rules.CORRUPTING:
        with suppress(UserCodeError):  # torch refuses `out=` with gradients by itself.
            found += formula_rules.missing_formula(call)
    return Outcome(found, value=Examined(written, has_launched(), _traced_ops(call)))


def _traced_ops(call: FrozenCall) -> int:
    if not isinstance(call.op, FunctionOp):
        return 1
    count = 0

    def around(made: Dispatched) -> object:
        nonlocal count
        before, result = count, made.run(made.args, made.kwargs)
        count = before + 1  # Without those inside a kernel.
        return result

    with suppress(UserCodeError):  # The other checks say why.
        Forward.of(call, EveryOp(around))
    return count


def is_repeatable(call: FrozenCall, tolerance: Tolerance) -> Outcome[bool]:
    call = replace(call, grads=())
    sides = EagerOpCall(call, "first"), EagerOpCall(call, "second")
    if not unstable_bytes([side.calls[0].after for side in sides]):
        return Outcome(value=True)
    judged = judge(*sides, SAME_VALUES, tolerance)
    return Outcome(value=not (judged.findings or judged.unchecked))


@dataclass(frozen=True)
class VariantTrial:
    given: FrozenCall
    varied: VariedCall
    tolerance: Tolerance
    is_repeatable: bool
    reference: Callable[..., Any] | None
    derivatives: tuple[str, ...]  # The paths whose gradients were right in the given call.

    @property
    def trial(self) -> Trial[None]:
        is_wild = not self.varied.variant.is_surely_valid
        return replace(eager_trial(self.varied.call, self._check), may_harm=is_wild)

    def _check(self) -> Outcome:
        found, is_guess = Outcome(examine(self.varied.call)), not self.varied.variant.keeps_values
        codes = {each.code for each in found.findings}
        if is_guess and codes & {*rules.OUT_OF_BOUNDS, rules.RESHAPE, rules.FAKE_REFUSES}:
            return found
        try:
            call = self._differentiable(found)
            if self.is_repeatable:
                self._check_values(call, found)
        except UserCodeError:
            if not found.findings:
                raise
        return found

    def _differentiable(self, found: Outcome) -> FrozenCall:
        """The variant, without gradients if its backward pass raises."""
        call, variant = self.varied.call, self.varied.variant
        try:
            if call.grads and (forward := Forward.of(call)).roots:
                forward.backward(random_cotangents(forward.roots))
                found.findings += formula_rules.inner_breaches(call, in_any_layout=False)
                return call
        except BackwardError as error:
            is_excused = variant.word == DTYPES.word or not variant.is_surely_valid
            if not (is_excused or formula_rules.is_on_purpose(error.error)):
                found.findings.append(formula_rules.raised(call, error, rules.BACKWARD_RAISES))
        return replace(call, grads=())

    def _check_values(self, call: FrozenCall, found: Outcome) -> None:
        is_guess, said = not self.varied.variant.keeps_values, len(found.findings)
        if is_guess:
            found.add(check_tails(self.given, self.varied))
        else:
            found.findings += self._other_values(call)
        if self.reference and len(found.findings) == said:
            try:
                found.add(check_op_reference(call, self.reference, self.tolerance, is_guess))
            except ReferenceRaisedError:
                text = f"The reference refuses some variants that {call.name} takes."
                found.unchecked.append(Unchecked(rules.REFERENCE, text))
        is_valid_guess = is_guess and self.varied.variant.is_surely_valid
        if is_valid_guess and call.grads and len(found.findings) == said:
            found.findings += check_derivative(call, self.derivatives, is_brief=True).findings

    def _other_values(self, call: FrozenCall) -> Iterator[Finding]:
        given = replace(self.given, grads=call.grads)
        if Forward.of(given).has_drawn:  # Random numbers are dealt out in the order of memory.
            return
        sides = EagerOpCall(given, "as given"), EagerOpCall(call, "in this layout")
        if others := judge(*sides, SAME_VALUES, self.tolerance).findings:
            variant = self.varied.variant
            subject = "each argument" if variant.word == PIECES.word else listed(variant.paths)
            what = "gradients" if all(x.subject.endswith(GRADIENT) for x in others) else "results"
            yield breach(
                call,
                rules.LAYOUT,
                subject,
                f"silently gives other {what} when {subject} has the same values in another layout",
                "Follow the strides and the offset, call .contiguous() on what is only read, or "
                "refuse such arguments, as with TORCH_CHECK(x.is_contiguous()).",
                f"In eager, {'; '.join(each.headline for each in others[:3])}.",
            )

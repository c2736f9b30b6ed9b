"""Holds the values of one variant against whatever can tell: the given call, or a reference."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness._torch.triton.interpreter import has_launched
from harness.auditing import other_values, races
from harness.auditing.tails import check_tails
from harness.auditing.varied_calls import VariedCall
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.derivative import check_derivative
from harness.checks.contracts.rules import breach
from harness.checks.judge import judge
from harness.checks.made_up import MadeUp
from harness.checks.policies import SAME_VALUES
from harness.checks.reference import ReferenceRaisedError, check_op_reference
from harness.compare.snapshot import GRADIENT, Call
from harness.compare.tolerance import Tolerance
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import EagerOpCall
from harness.variants.indices import INDICES
from harness.variants.long_rows import LONG_ROWS
from harness.variants.mixed_dtypes import MIXED_DTYPES
from harness.variants.pieces import PIECES
from harness.variants.scalars import SCALARS
from harness.variants.variant import listed


@dataclass(frozen=True)
class Checks:
    """What the given call has shown that variants can be held to."""

    tolerance: Tolerance
    is_repeatable: bool
    reference: Callable[..., Any] | None
    derivatives: tuple[str, ...]  # The paths whose gradients were right.
    guards: bool  # Whether to look for stray reads.
    may_widen: bool
    seconds: float  # Of CPU time, after which a call is taken to hang; or 0.
    is_forked: bool


@dataclass(frozen=True)
class VariantValues:
    given: FrozenCall
    varied: VariedCall
    checks: Checks

    def check(self) -> Outcome:
        """Checks the values. What a race has caused is told as that race."""
        found, call, variant = self._once(), self.varied.call, self.varied.variant
        varies = any(each.code == "state" for each in found.unchecked)
        # Threads meet where there is enough work for several, or at one index.
        is_contended = variant.word in (LONG_ROWS.word, INDICES.word) and variant.is_surely_valid
        if has_launched() or not (varies or found.findings or is_contended):
            return found
        if raced := races.repeat(
            call, races.CALLS_IN_DOUBT if varies else races.FEW_CALLS
        ).findings:
            reference = self.checks.reference
            if not other_values.overwrites_at_repeats(
                self.given, self.varied, reference or call.op
            ):
                return Outcome(raced)
            text = f"{call.name} gives other values each time at a repeated index. Only a reference"
            listed = Unchecked("contract", f"{text} can tell whether any of the writes may win.")
            return Outcome([], [] if reference else [listed])
        if found.findings and not self._once().findings:
            return Outcome(
                [races.race(call, f"Once, and not again: {found.findings[0].headline}.")]
            )
        return found

    def _once(self) -> Outcome:
        given, varied, found = self.given, self.varied, Outcome()
        call, variant = varied.call, varied.variant
        if variant.keeps_values:
            return Outcome(list(self._other_results(given, call)))
        if variant.word == MIXED_DTYPES.word:
            found.findings += other_values.misread(given, varied)
        elif variant.size and variant.is_surely_valid:
            found.add(check_tails(given, varied, lists_guesses=not self.checks.reference))
        left = None
        if not found.findings and (reference := self._reference()):
            compared = self._against(reference)
            left = compared.value
            found.add(compared)
        if variant.is_guess and not found.findings:
            left = left or EagerOpCall(call, "op").calls[0]
            found.add(other_values.check_nan(given, varied, left, self.checks.may_widen))
        tries = variant.tries_derivative
        tries = variant.is_surely_valid and not variant.has_ties if tries is None else tries
        if tries and call.grads and not (found.findings or found.notes):
            paths, is_indexed = self.checks.derivatives, variant.word == INDICES.word
            found.findings += check_derivative(call, paths, (), True, is_indexed).findings
        return found

    def _reference(self) -> Callable[..., Any] | None:
        """Returns the reference, unless it has no say on what the variant has changed."""
        variant, reference = self.varied.variant, self.checks.reference
        if not (variant.word == SCALARS.word or (variant.is_guess and not variant.is_surely_valid)):
            return reference
        with suppress(UserCodeError):
            if reference and other_values.is_meant(self.given, self.varied, reference).value:
                return reference
        return None

    def _against(self, reference: Callable[..., Any]) -> Outcome[Call]:
        """Its value is what the op has left."""
        call, variant = self.varied.call, self.varied.variant
        is_mixed = variant.word == MIXED_DTYPES.word
        is_far = variant.is_guess or is_mixed or variant.word == LONG_ROWS.word
        made_up = MadeUp(is_far, variant.has_ties, is_mixed)
        try:
            compared = check_op_reference(call, reference, self.checks.tolerance, made_up)
        except ReferenceRaisedError:
            text = f"The reference refuses some variants that {call.name} takes."
            return Outcome([], [] if is_far else [Unchecked(rules.REFERENCE, text)])
        assert compared.value
        found = compared.findings or list(other_values.swallowed_nan(self.varied, *compared.value))
        if found and other_values.overwrites_at_repeats(self.given, self.varied, reference):
            found = []
        listed = [each for each in compared.unchecked if not is_far or each.code == "state"]
        return Outcome(found, listed, value=compared.value[1])

    def _other_results(self, given: FrozenCall, call: FrozenCall) -> Iterator[Finding]:
        sides = EagerOpCall(given, "as given"), EagerOpCall(call, "in this layout")
        if sides[0].calls[0].has_drawn:
            return  # Random numbers are dealt out in the order of memory.
        judged = judge(*sides, SAME_VALUES, self.checks.tolerance)
        if any(each.code == "state" for each in judged.unchecked):
            yield from races.repeat(call, races.CALLS_IN_DOUBT).findings
        if others := judged.findings:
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

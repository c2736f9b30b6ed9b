"""The eager checks of one variant, as a task that may take its process down."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from harness._torch.triton.interpreter import has_launched
from harness.auditing import other_values, races
from harness.auditing.eager_trials import eager_trial
from harness.auditing.far_call import check_far
from harness.auditing.tails import check_tails
from harness.auditing.varied_calls import VariedCall
from harness.capture.backward import BackwardError
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import formula_rules, rules
from harness.checks.contracts.derivative import check_derivative
from harness.checks.contracts.examining import examine, examine_writes
from harness.checks.contracts.guard_pages import GuardPages, has_guard_pages, reads_margins
from harness.checks.contracts.rules import breach
from harness.checks.judge import judge
from harness.checks.made_up import MadeUp
from harness.checks.policies import SAME_VALUES
from harness.checks.reference import ReferenceRaisedError, check_op_reference
from harness.compare.snapshot import GRADIENT
from harness.compare.tolerance import Tolerance
from harness.execute.choosing import safest_executor
from harness.execute.trials import Trial
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import EagerOpCall, Forward, random_cotangents
from harness.system.processes import close_stderr, ending_after
from harness.variants.dtypes import DTYPES
from harness.variants.indices import INDICES
from harness.variants.long_rows import LONG_ROWS
from harness.variants.mixed_dtypes import MIXED_DTYPES
from harness.variants.pieces import PIECES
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
    seconds: float | None  # After which a made-up value is taken to keep the kernel busy for good.


def guard_pages_for(varied: VariedCall | None) -> list[GuardPages]:
    """An index or a count is what leads a kernel to before the start."""
    is_both = varied is None or varied.variant.word == INDICES.word
    return [GuardPages(is_at_start=each) for each in (False, True)[: 1 + is_both]]


def stray_reads(call: FrozenCall, varied: VariedCall | None = None) -> list[Finding]:
    """Looks for them by whatever means there is here. With guard pages, one ends the process."""
    if has_launched():  # The interpreter has checked each load.
        return []
    with suppress(UserCodeError):
        if not has_guard_pages(call):
            return reads_margins(call)
        return [found for pages in guard_pages_for(varied) for found in pages.run(call)]
    return []


@dataclass(frozen=True)
class VariantTrial:
    given: FrozenCall
    varied: VariedCall
    checks: Checks

    @property
    def trial(self) -> Trial[float]:
        """Its value is the CPU time of one call."""
        variant = self.varied.variant
        is_wild = variant.is_guess or not variant.is_surely_valid
        return replace(eager_trial(self.varied.call, self._check, builds=False), may_harm=is_wild)

    def _check(self) -> Outcome[float]:
        call, variant, seconds = self.varied.call, self.varied.variant, self.checks.seconds
        if seconds and not variant.is_surely_valid and safest_executor().copies_process:
            close_stderr()
        if variant.place:
            return Outcome(
                [*check_far(call, variant.paths[0], variant.place, self.checks.tolerance)]
            )
        with ending_after(seconds) if seconds and variant.is_guess else nullcontext():
            is_brief = variant.is_guess or variant.word == LONG_ROWS.word
            start = time.process_time()
            found = Outcome[float](examine_writes(call) if is_brief else examine(call))
            found.value = time.process_time() - start
            codes = {each.code for each in found.findings}
            if not variant.keeps_values and codes & {
                *rules.OUT_OF_BOUNDS,
                rules.RESHAPE,
                rules.FAKE_REFUSES,
            }:
                return found
            if (
                self.checks.guards
                and not codes & rules.CORRUPTING
                and (strays := stray_reads(call, self.varied))
            ):
                return replace(found, findings=found.findings + strays)
        try:
            call = self._differentiable(found)
            if self.checks.is_repeatable:
                found.add(self._steady_values(call))
        except UserCodeError:
            if not found.findings:
                raise
        return found

    def _differentiable(self, found: Outcome[float]) -> FrozenCall:
        """The variant, without gradients if its backward pass raises."""
        call, variant = self.varied.call, self.varied.variant
        try:
            if call.grads and (forward := Forward.of(call)).roots:
                forward.backward(random_cotangents(forward.roots))
                if not variant.is_guess:
                    found.findings += formula_rules.inner_breaches(call, in_any_layout=False)
                return call
        except BackwardError as error:
            is_cast = variant.word in (DTYPES.word, MIXED_DTYPES.word)
            is_excused = is_cast or variant.is_guess or not variant.is_surely_valid
            if not (is_excused or formula_rules.is_on_purpose(error.error)):
                found.findings.append(formula_rules.raised(call, error, rules.BACKWARD_RAISES))
        return replace(call, grads=())

    def _steady_values(self, call: FrozenCall) -> Outcome:
        """Checks the values. What a race has caused is told as that race."""
        found, variant = self._values(call), self.varied.variant
        varies = any(each.code == "state" for each in found.unchecked)
        # Threads meet where there is enough work for several, or at one index.
        is_contended = variant.word in (LONG_ROWS.word, INDICES.word) and variant.is_surely_valid
        if has_launched() or not (varies or found.findings or is_contended):
            return found
        calls = races.CALLS_IN_DOUBT if varies else races.FEW_CALLS
        if raced := races.repeat(call, calls).findings:
            return Outcome(raced)
        if found.findings and not self._values(call).findings:
            evidence = f"Once, and not again: {found.findings[0].headline}."
            return Outcome([races.race(call, evidence)])
        return found

    def _values(self, call: FrozenCall) -> Outcome:
        variant, found = self.varied.variant, Outcome()
        varied, given = replace(self.varied, call=call), replace(self.given, grads=call.grads)
        if variant.keeps_values:
            return Outcome(list(self._other_results(given, call)))
        if variant.word == MIXED_DTYPES.word:
            found.findings += other_values.misread(given, varied)
        elif variant.size and variant.is_surely_valid:
            found.add(check_tails(given, varied, lists_guesses=not self.checks.reference))
        if not found.findings:
            found.add(self._against_reference(given, varied))
        tries = variant.tries_derivative
        tries = variant.is_surely_valid and not variant.has_ties if tries is None else tries
        if tries and call.grads and not (found.findings or found.notes):
            paths, is_indexed = self.checks.derivatives, variant.word == INDICES.word
            found.findings += check_derivative(call, paths, (), True, is_indexed).findings
        return found

    def _against_reference(self, given: FrozenCall, varied: VariedCall) -> Outcome:
        call, variant, reference = varied.call, varied.variant, self.checks.reference
        found, left = Outcome(), None
        if reference and variant.is_guess and not variant.is_surely_valid:
            is_meant = False
            with suppress(UserCodeError):
                is_meant = bool(other_values.is_meant(given, varied, reference).value)
            reference = reference if is_meant else None
        if reference:
            is_mixed = variant.word == MIXED_DTYPES.word
            is_far = variant.is_guess or is_mixed or variant.word == LONG_ROWS.word
            made_up = MadeUp(is_far, variant.has_ties, is_mixed)
            try:
                compared = check_op_reference(call, reference, self.checks.tolerance, made_up)
                assert compared.value
                expected, left = compared.value
                if compared.findings and other_values.overwrites_at_repeats(
                    given, varied, reference
                ):
                    compared.findings = []
                found.findings += compared.findings or other_values.swallowed_nan(
                    varied, expected, left
                )
                found.unchecked += [
                    x for x in compared.unchecked if not is_far or x.code == "state"
                ]
            except ReferenceRaisedError:
                text = f"The reference refuses some variants that {call.name} takes."
                found.unchecked += [] if is_far else [Unchecked(rules.REFERENCE, text)]
        if variant.is_guess and not found.findings:
            left = left or EagerOpCall(call, "op").calls[0]
            found.add(other_values.check_nan(given, varied, left, self.checks.may_widen))
        return found

    def _other_results(self, given: FrozenCall, call: FrozenCall) -> Iterator[Finding]:
        sides = EagerOpCall(given, "as given"), EagerOpCall(call, "in this layout")
        if any(before != after for before, after in sides[0].calls[0].generators.values()):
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

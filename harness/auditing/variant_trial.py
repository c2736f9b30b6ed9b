"""The eager checks of one variant, as a task that may take its process down."""

import math
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace

from harness._torch.triton.interpreter import has_launched
from harness.auditing.eager_trials import eager_trial
from harness.auditing.far_call import check_far
from harness.auditing.variant_values import Checks, VariantValues
from harness.auditing.varied_calls import VariedCall
from harness.capture.backward import BackwardError
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import formula_rules, rules
from harness.checks.contracts.examining import examine, examine_writes
from harness.checks.contracts.guard_pages import GuardPages, has_guard_pages, reads_margins
from harness.checks.contracts.kernel_run import KernelRun
from harness.execute.trials import Trial
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.subjects.eager_op_call import Forward, random_cotangents
from harness.system.processes import close_stderr, ending_after, growing_at_most
from harness.variants.dtypes import DTYPES
from harness.variants.indices import INDICES
from harness.variants.long_rows import LONG_ROWS
from harness.variants.mixed_dtypes import MIXED_DTYPES

_UNFIT = {*rules.OUT_OF_BOUNDS, rules.RESHAPE, rules.FAKE_REFUSES}
_MOST_ELEMENTS, _MOST_BYTES, _GROWTH = 1 << 19, 1 << 30, 4
_CALLS_FOR_VALUES = 10  # So many times the time for one call.


def _elements(call: FrozenCall) -> int:
    return sum(each.numel() for each in KernelRun.of(call).returned.values())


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
        call, variant, checks = self.varied.call, self.varied.variant, self.checks
        if checks.is_forked and not variant.is_surely_valid:
            close_stderr()
        if variant.place:
            return Outcome([*check_far(call, variant.paths[0], variant.place, checks.tolerance)])
        with self._timed(1):
            if variant.size and self._is_too_large():
                return Outcome.refused("its results would be very large")
            found, may_go_on = self._contract()
        try:
            with self._timed(_CALLS_FOR_VALUES):
                call = self._differentiable(found) if may_go_on else call
                if may_go_on and checks.is_repeatable:
                    varied, given = (
                        replace(self.varied, call=call),
                        replace(self.given, grads=call.grads),
                    )
                    found.add(VariantValues(given, varied, checks).check())
        except UserCodeError:
            if not found.findings:
                raise
        return found

    def _timed(self, times: int) -> AbstractContextManager[None]:
        growth = max(self.varied.call.nbytes / max(self.given.nbytes, 1), 1)
        seconds = times * self.checks.seconds * math.sqrt(growth)
        return ending_after(seconds) if seconds else nullcontext()

    def _is_too_large(self) -> bool:
        """Returns whether its results have outgrown the given call's, as they do with two sizes."""
        if self.varied.call.nbytes <= self.given.nbytes:
            return False
        limit = _MOST_BYTES + _GROWTH * self.given.nbytes
        with growing_at_most(limit) if self.checks.is_forked else nullcontext():
            try:
                size = _elements(self.varied.call)
            except UserCodeError as error:  # The contract's own run judges any other error.
                return "memory" in str(error).lower()
        return size > _MOST_ELEMENTS and size > _GROWTH * _elements(self.given)

    def _contract(self) -> tuple[Outcome[float], bool]:
        """Also returns whether the call may be made again, on memory that nothing guards."""
        call, variant, start = self.varied.call, self.varied.variant, time.process_time()
        is_brief = variant.is_guess or variant.word == LONG_ROWS.word
        found = examine_writes(call) if is_brief else examine(call)
        seconds, codes = time.process_time() - start, {each.code for each in found}
        if codes & _UNFIT and not variant.keeps_values:
            return Outcome(found, value=seconds), False
        looks = self.checks.guards and not codes & rules.CORRUPTING
        strays = stray_reads(call, self.varied) if looks else []
        return Outcome(found + strays, value=seconds), not strays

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

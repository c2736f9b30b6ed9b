"""Runs the variants of one call in eager, and sorts them: passed, faulty, refused or crashed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from harness.auditing import races
from harness.auditing.deaths import at_guard_page
from harness.auditing.eager_trials import eager_trial
from harness.auditing.far_call import overflow
from harness.auditing.other_values import is_meant
from harness.auditing.unsupported import DECLARED, Unsupported
from harness.auditing.variant_trial import VariantTrial, guard_pages_for
from harness.auditing.variant_values import Checks
from harness.auditing.varied_calls import VariedCall, args_of
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.guard_pages import has_guard_pages
from harness.execute.trials import run_trial, run_trials
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.model.unchecked import Unchecked
from harness.variants import variants_for
from harness.variants.dimensions import DIMENSIONS
from harness.variants.dtypes import FLOAT_DTYPES
from harness.variants.edges import is_constant, varied
from harness.variants.indices import COUNTS, INDEX_DTYPES
from harness.variants.long_rows import LONG_ROWS
from harness.variants.placing import with_values
from harness.variants.variant import FOR_AUDIT, CallArgs, Variant

_MOST_BYTES_AT_ONCE = 1 << 27  # Of the variants' arguments.
# For one call, in CPU time. Rows get longer only after a call that took less.
_QUICK, _QUICK_IF_INTERPRETED = 0.03, 1.0
_WILD = {*rules.OUT_OF_BOUNDS, rules.STRAY_READ, rules.RESHAPE}


@dataclass
class VariantAudit:
    call: FrozenCall
    unsupported: Unsupported
    checks: Checks
    is_interpreted: bool
    on_fault: Callable[[Finding, VariedCall], None]
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    crashed: dict[str, str] = field(default_factory=dict)
    taken: list[Variant] = field(default_factory=list)  # Those that the op took without a fault.
    unchecked: list[Unchecked] = field(default_factory=list)
    doubts: dict[str, list[str]] = field(default_factory=dict)  # The titles, by what they gave.

    def run(self, seconds: float) -> None:
        """`seconds` is the CPU time of the given call."""
        args = replace(
            args_of(self.call),
            is_interpreted=self.is_interpreted,
            is_declared=self.unsupported.covers,
        )
        variants = list(self._undeclared(args))
        late = [each for each in variants if each.place or each.word == LONG_ROWS.word]
        base = _with_varied_values(self.call, args)
        self._run((each for each in variants if each not in late), args, base)
        self._run(filter(self._follows_strides, (each for each in late if each.place)), args, base)
        for each in (each for each in late if not each.place):
            if seconds > (_QUICK_IF_INTERPRETED if self.is_interpreted else _QUICK):
                self.skipped[each.title] = "shorter rows already take long"
            else:
                seconds = self._run([each], args, base)

    def _undeclared(self, args: CallArgs) -> Iterator[Variant]:
        for variant in variants_for(FOR_AUDIT, args):
            if self.unsupported.covers(variant.word, variant.paths):
                self.skipped[variant.title] = DECLARED
            else:
                yield variant

    def _follows_strides(self, far: Variant) -> bool:
        """Returns whether the op has taken gaps between those rows, so that only size is new."""
        is_vector = sum(size > 1 for size in self.call.views[far.paths[0]].shape) == 1
        word = "strided" if is_vector else "padded"
        follows = any(each.word == word and each.paths == far.paths for each in self.taken)
        if not (follows and self.checks.is_repeatable):
            self.skipped[far.title] = (
                "its values cannot be compared" if follows else f"it has not passed `{word}`"
            )
        return follows and self.checks.is_repeatable

    def _run(
        self, variants: Iterable[Variant], args: CallArgs, of_layouts: tuple[FrozenCall, CallArgs]
    ) -> float:
        """Returns the CPU time of one call of the last."""
        pending = (
            VariantTrial(call, VariedCall.of(call, each, own), self.checks)
            for each in variants
            for call, own in [of_layouts if each.keeps_values else (self.call, args)]
        )
        at_once, seconds = max(_MOST_BYTES_AT_ONCE // max(self.call.nbytes, 1), 1), 0.0
        while batch := list(itertools.islice(pending, at_once)):
            for trial, outcome in zip(batch, run_trials([x.trial for x in batch]), strict=True):
                outcome = self._explained(trial, outcome)
                self._take(trial.varied, outcome)
                seconds = float("inf") if outcome.findings else outcome.value or 0.0
        return seconds

    def _explained(self, trial: VariantTrial, outcome: Outcome[float]) -> Outcome[float]:
        call, variant = trial.varied.call, trial.varied.variant
        if any(each.code == rules.RACE for each in outcome.findings):
            is_declared = self.unsupported.covers(rules.RACE, [])
            if is_declared or races.is_state(call, races.CALLS):
                return Outcome.refused("it gives other values each time")
        if outcome.status is not Status.DIED:
            return outcome
        if "SIGPROF" in outcome.findings[0].headline:
            return Outcome(reason="it does not finish", ending=Status.DIED)
        if variant.place:
            return Outcome([overflow(call, variant.paths[0], "It takes its process down.")])
        if not (self.checks.guards and has_guard_pages(call)):
            return outcome
        if not self._is_surely_valid(trial.varied, outcome.findings):
            return Outcome(
                [
                    replace(
                        outcome.findings[0], headline=f"{call.name} dies, or touches a guard page"
                    )
                ]
            )
        if stray := at_guard_page(call, guard_pages_for(trial.varied)):
            return Outcome([stray])
        return run_trial(replace(trial, checks=replace(self.checks, guards=False)).trial)

    def _is_surely_valid(self, varied: VariedCall, found: list[Finding]) -> bool:
        variant, reference = varied.variant, self.checks.reference
        if variant.is_surely_valid:
            return True
        # A caller may well pad its indices, and must not have other memory overwritten for it.
        if variant.padding is not None and found[0].code == rules.STRAY_WRITE:
            return True
        if not (reference and variant.is_guess):
            return False
        task = functools.partial(is_meant, self.call, varied, reference)
        return bool(run_trial(eager_trial(varied.call, task)).value)

    def _take(self, varied: VariedCall, outcome: Outcome[float]) -> None:
        variant, title = varied.variant, varied.variant.title
        wild = [each for each in outcome.findings if each.code in _WILD]
        refusals = [each for each in outcome.findings if each.code == rules.FAKE_REFUSES]
        found = [each for each in outcome.findings if each not in refusals]
        if _is_miscounted(varied):
            found = [each for each in found if each.code != rules.FAKE_LIES]
        if wild and not self._is_surely_valid(varied, wild):
            self.crashed[title] = f"the arguments may not fit together: {wild[0].headline}"
        elif outcome.status is Status.DIED and outcome.reason:
            self.crashed[title] = outcome.reason
        elif outcome.reason or (refusals and not (found and variant.keeps_values)):
            self.skipped[title] = outcome.reason or refusals[0].headline
        else:
            self.ran.append(title)
            self.unchecked += [x for x in outcome.unchecked if x.code in ("reference", "contract")]
            for each in outcome.notes:
                self.doubts.setdefault(each, []).append(title)
            for fault in found:
                if fault.code not in rules.DECLARABLE or not self.unsupported.covers(
                    fault.code, [fault.subject]
                ):
                    self.on_fault(fault, varied)
            self.taken += [] if outcome.findings else [variant]


def _is_miscounted(varied: VariedCall) -> bool:
    """Returns whether the call's own counts, such as offsets, contradict its new size."""
    variant, views = varied.variant, varied.call.views
    has_counts = any(x.dtype in INDEX_DTYPES and COUNTS.search(path) for path, x in views.items())
    is_resized = variant.size is not None or variant.word == DIMENSIONS.word
    return is_resized and not variant.is_surely_valid and (has_counts or variant.size == 0)


def _with_varied_values(call: FrozenCall, args: CallArgs) -> tuple[FrozenCall, CallArgs]:
    """Returns a call in which a misplaced read shows. Among equal values it does not."""
    floats = {x: args.tensors[x] for x in args.movable if args.tensors[x].dtype in FLOAT_DTYPES}
    read = {path: each for path, each in floats.items() if path not in args.written} or floats
    if not read or not all(each.numel() > 1 and is_constant(each) for each in read.values()):
        return call, args
    args = args.replacing({path: with_values(each, varied(each)) for path, each in read.items()})
    return call.with_values(args.values), args

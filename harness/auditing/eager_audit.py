"""The eager half of an audit: the call, its backward pass and each variant."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness._torch.isolation import on_one_thread
from harness.auditing import eager_trials, races, vmap
from harness.auditing.deaths import at_guard_page
from harness.auditing.eager_trials import eager_trial
from harness.auditing.gradients import GradientAudit
from harness.auditing.unsupported import BACKWARD, DECLARED, Unsupported
from harness.auditing.variant_audit import VariantAudit
from harness.auditing.variant_trial import guard_pages_for, stray_reads
from harness.auditing.variant_values import Checks
from harness.auditing.varied_calls import VariedCall
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.guard_pages import has_guard_pages
from harness.checks.contracts.rules import distinct
from harness.checks.reference import ReferenceRaisedError, check_op_reference
from harness.compare.tolerance import Tolerance
from harness.execute.choosing import safest_executor
from harness.execute.executor import Executor
from harness.execute.trials import run_trial
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.model.unchecked import Unchecked
from harness.variants.dtypes import DTYPES
from harness.variants.variant import Variant

# A variant may keep a kernel busy for good. It gets this many times the given call's time.
_PATIENCE, _LEAST_SECONDS, _SECONDS_TO_BUILD = 300, 3, 100
_MOST_TITLES = 6
_AT_OTHER_SIZES = (
    "At other sizes, look at the last block and what pads it, at an index that stays 0, and at "
    "the dtype in which it accumulates: a long sum needs float32."
)
# By the word of a variant, what mostly makes a kernel disagree with its reference only there.
_LIKELY_CAUSES = {
    **dict.fromkeys(["sizes", "inner_sizes", "ranks", "long_rows"], _AT_OTHER_SIZES),
    "extremes": "At extreme values, look for an overflow, a maximum that starts at 0, and 0 / 0.",
    **dict.fromkeys(["masks", "nonfinite"], "A row that is fully masked gives 0 / 0 or inf - inf."),
    "indices": "Updates at a repeated index must add up, and a padding index must be skipped.",
    "scalars": "See that both the forward and the backward pass use that number.",
}
# By the code of a finding, the word that declares it.
_DECLARED_BY = {
    **{word: word for word in rules.DECLARABLE},
    **dict.fromkeys([rules.NO_FORMULA, rules.BACKWARD_RAISES, rules.MISFIT], BACKWARD),
    **dict.fromkeys([rules.MISSING, rules.NEEDS], rules.COTANGENT),
}


@dataclass
class EagerAudit:
    call: FrozenCall
    unsupported: Unsupported
    tolerance: Tolerance
    reference: Callable[..., Any] | None
    on_finding: Callable[[], None]
    findings: list[Finding] = field(default_factory=list)  # In the call as it was given.
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    # Of its backward pass, its reference and its vmap rule, none of which forbids compiling it.
    others: Outcome = field(default_factory=Outcome)
    crashed: dict[str, str] = field(default_factory=dict)
    taken: list[Variant] = field(default_factory=list)  # Those that the op took without a fault.
    unrepeatable: str = ""  # Why no values can be compared, in words that follow its name.
    unsent: str = ""  # Why nothing but the given call can be run.
    traced_ops: int = 1
    shown_by: dict[Hashable, FrozenCall] = field(default_factory=dict)  # A variant, by finding.
    is_interpreted: bool = False
    _seconds: float = 0.0
    _guards: bool = True
    _derivatives: tuple[str, ...] = ()
    _in_variants: list[tuple[Finding, str, str]] = field(default_factory=list)  # Title and word.

    @property
    def is_repeatable(self) -> bool:
        return not self.unrepeatable

    def examine_given(self) -> Outcome[Any]:
        """Examines the call as it was given. The outcome has a reason if that cannot be made."""
        call = self.call
        if self.unsupported.covers(BACKWARD, []):
            call = replace(call, grads=())
        trial = replace(
            eager_trial(call, lambda: eager_trials.examine_given(call)), if_it_dies=None
        )
        outcome = run_trial(trial)
        # A new process has imported the op's module, but knows nothing of what ran since.
        is_unfit = outcome.status in (Status.REFUSED, Status.NOT_CHECKED)
        if is_unfit and not safest_executor().copies_process:
            self.unsent = outcome.reason
            if outcome.status is Status.REFUSED:
                self.unsent = f"It needs a process of its own, and there it raised {outcome.reason}"
            outcome = run_trial(trial, Executor())  # It is the user's own call, so it can run here.
        if found := outcome.value:
            self.call = call.writing(found.written)
            self.is_interpreted, self.traced_ops = found.is_interpreted, found.traced_ops
            self._seconds = found.seconds
            for each in outcome.findings:
                if each.code not in (rules.NO_FORMULA, rules.STRAY_READ):
                    self.findings.append(each)
                elif not self.unsupported.covers(each.code, []):
                    self.others.findings.append(each)
            self.ran.append("the call as given")
        return outcome

    def beyond_the_contract(self) -> None:
        """The given call's reads, repeats, backward pass, reference and vmap rule."""
        call, tolerance = self.call, self.tolerance
        gradients = GradientAudit(call, self.unsupported, tolerance)
        differentiated = gradients.differentiated()
        self._check_reads(differentiated)
        self._repeat(differentiated)
        gradients.run(self.is_repeatable)
        self.call, self._derivatives = gradients.call, gradients.right
        self.others.add(gradients.found)
        self.ran += gradients.ran
        self.skipped |= gradients.skipped
        self.on_finding()
        self.check_reference(self.call)
        if vmap.has_rule(call):
            if self.unsupported.covers(rules.VMAP, []):
                self.skipped["vmap"] = DECLARED
            elif self.is_repeatable:
                self._take("vmap", lambda: vmap.check_vmap(call, tolerance))

    def check_reference(self, call: FrozenCall) -> None:
        if reference := self.reference:
            task = functools.partial(_against, call, reference, self.tolerance)
            if not self._take("the reference", task):
                self.reference = None  # Each variant would say the same.
                text = f"The variants of {call.name} were not held against the reference."
                self.others.unchecked.append(Unchecked(rules.REFERENCE, text))

    def _check_reads(self, call: FrozenCall) -> None:
        title = "guard pages" if has_guard_pages(call) else "other bytes around the arguments"
        if self.unsupported.covers(rules.STRAY_READ, []):
            self.skipped[title], self._guards = DECLARED, False
        elif not self.is_interpreted:
            outcome = run_trial(eager_trial(call, lambda: Outcome(stray_reads(call))))
            if outcome.status is Status.DIED:
                stray = at_guard_page(call, guard_pages_for(None))
                outcome = Outcome([stray]) if stray else outcome
            if outcome.status is Status.DIED:
                self.skipped[title], self._guards = "it dies on unaligned memory", False
                text = f"{call.name} dies on unaligned memory, so no guard page was put behind it."
                self.others.unchecked.append(Unchecked("contract", text))
                return
            self.ran.append(title)
            self.others.findings += [
                x for x in outcome.findings if not self.unsupported.covers(x.code, [x.subject])
            ]
            if outcome.findings:
                self._guards = False
                self.unrepeatable = "leaves its arguments" if self.others.findings else ""

    def _repeat(self, call: FrozenCall) -> None:
        if self.unrepeatable:
            return
        task = functools.partial(races.repeat, call)
        repeated = run_trial(eager_trial(call, task, " when it is called again"))
        # The interpreter's notes on loads have been taken from the first call.
        repeated.findings = [each for each in repeated.findings if each.code != rules.STRAY_READ]
        if repeated.ending or not repeated.value:
            self.others.add(repeated)
            self.unrepeatable = f"cannot be called again ({repeated.reason or 'its process dies'})"
        elif repeated.findings:
            self.unrepeatable = "gives other values each time"
            self.others.findings += self._not_meant(call, repeated.findings, repeated.value.calls)
            self.reference = None if self.others.findings else self.reference
        else:
            self.unrepeatable = repeated.value.why_unlike

    def _not_meant(self, call: FrozenCall, found: list[Finding], calls: int) -> list[Finding]:
        """Returns a race. State is no fault, unless the reference has none."""
        if found[0].code != rules.RACE:
            return found
        if self.unsupported.covers(rules.RACE, []):
            return []
        if not races.is_state(call, calls):
            return found
        if not (reference := self.reference):
            return []
        steady = functools.partial(races.is_steady, call, reference)
        what = "keeps state from call to call, and its reference does not"
        remedy = "Clear its workspace at each call, or give the reference the same state."
        fault = rules.breach(call, rules.RACE, "state", what, remedy, *found[0].details[:-1])
        return [fault] if run_trial(eager_trial(call, steady)).value else []

    def _take(self, title: str, task: Callable[[], Outcome]) -> bool:
        outcome = run_trial(eager_trial(self.call, task, f" with {title}"))
        outcome.findings = [each for each in outcome.findings if each.code != rules.STRAY_READ]
        if outcome.reason:
            self.skipped[title] = outcome.reason
            text = f"{self.call.name} was not checked with {title}: {outcome.reason}"
            self.others.unchecked.append(Unchecked("variant", text))
        else:
            self.ran.append(title)
            self.others.add(outcome)
        self.on_finding()
        return outcome.status is Status.PASSED

    @on_one_thread()
    def variants(self) -> None:
        seconds, executor = _LEAST_SECONDS + _PATIENCE * self._seconds, safest_executor()
        seconds += _SECONDS_TO_BUILD if self.is_interpreted or self.call.device != "cpu" else 0
        checks = Checks(
            replace(self.tolerance, is_brief=True),
            self.is_repeatable,
            self.reference,
            self._derivatives,
            self._guards,
            not self.unsupported.covers(DTYPES.word, self.call.views),
            seconds if executor.isolates else 0,
            executor.isolates and executor.copies_process,
        )
        own = VariantAudit(self.call, self.unsupported, checks, self.is_interpreted, self._add)
        own.run(self._seconds)
        self.ran += own.ran
        self.skipped |= own.skipped
        self.crashed, self.taken = own.crashed, own.taken
        self.others.unchecked += own.unchecked
        for what, titles in own.doubts.items():
            text = f"{self.call.name} gives {what} with: {'; '.join(titles)}."
            self.others.notes.append(f"{text} Nothing shows that it should take those.")

    def _add(self, fault: Finding, varied: VariedCall) -> None:
        if fault.identity not in (each.identity for each in self.others.findings):
            self._in_variants.append((fault, varied.variant.title, varied.variant.word))
            self.shown_by.setdefault(fault.identity, varied.call)
            self.on_finding()

    def faults(self, declaration: Callable[[Sequence[str]], str]) -> Iterator[Finding]:
        """Each fault once, with all the variants that show it, and how to declare it."""
        yield from self.findings
        for each in self.others.findings:
            word = _DECLARED_BY.get(each.code)
            hint = f" If that is meant, declare it: {declaration([word])}." if word else ""
            yield replace(each, remedy=(each.remedy + hint).strip())
        for first in distinct(each for each, _, _ in self._in_variants):
            alike = [entry for entry in self._in_variants if entry[0].identity == first.identity]
            titles = "; ".join(title for _, title, _ in alike[:_MOST_TITLES])
            titles += f"; and {len(alike) - _MOST_TITLES} more" if alike[_MOST_TITLES:] else ""
            words = list(dict.fromkeys(word for _, _, word in alike))
            hint = f" If the op is not meant to take these, declare them: {declaration(words)}."
            details = [f"seen with: {titles}", *first.details]
            if first.code == rules.REFERENCE and not first.observed:
                causes = dict.fromkeys(filter(None, map(_LIKELY_CAUSES.get, words)))
                first = replace(first, remedy=" ".join([*causes, first.remedy]))
            yield replace(first, details=details, remedy=first.remedy + hint, variants=words)


def _against(call: FrozenCall, reference: Callable[..., Any], tolerance: Tolerance) -> Outcome:
    try:
        found = check_op_reference(call, reference, tolerance)
        return Outcome(found.findings, found.unchecked)
    except ReferenceRaisedError as error:
        return Outcome([error.finding])

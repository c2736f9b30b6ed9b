"""The eager half of an audit: the call, its backward pass and each variant."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.auditing import eager_trials, vmap
from harness.auditing.eager_trials import VariantTrial, eager_trial
from harness.auditing.gradients import GradientAudit
from harness.auditing.unsupported import BACKWARD, DECLARED, Unsupported
from harness.auditing.varied_calls import VariedCall, args_of
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.rules import distinct
from harness.checks.reference import ReferenceRaisedError, check_op_reference
from harness.compare.tolerance import Tolerance
from harness.execute.choosing import safest_executor
from harness.execute.executor import Executor
from harness.execute.trials import run_trial, run_trials
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.model.unchecked import Unchecked
from harness.variants import variants_for
from harness.variants.variant import FOR_AUDIT, CallArgs, Variant

_MOST_BYTES_AT_ONCE = 1 << 27  # Of the variants' arguments.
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
    taken: list[Variant] = field(default_factory=list)  # Those that the op took without a fault.
    unrepeatable: str = ""  # Why no values can be compared, in words that follow its name.
    unsent: str = ""  # Why nothing but the given call can be run.
    traced_ops: int = 1
    shown_by: dict[Hashable, FrozenCall] = field(default_factory=dict)  # A variant, by finding.
    _is_interpreted: bool = False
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
            self._is_interpreted, self.traced_ops = found.is_interpreted, found.traced_ops
            for each in outcome.findings:
                (self.others.findings if each.code == rules.NO_FORMULA else self.findings).append(
                    each
                )
            self.ran.append("the call as given")
        return outcome

    def beyond_the_contract(self) -> None:
        """The given call's backward pass, its reference and its vmap rule."""
        call, tolerance = self.call, self.tolerance
        again = functools.partial(eager_trials.is_repeatable, call, tolerance)
        repeated = run_trial(eager_trial(call, again, " when it is called again"))
        self.others.add(repeated)
        if not repeated.value:
            self.unrepeatable = "gives other values each time"
        if repeated.ending:
            self.unrepeatable = f"cannot be called again ({repeated.reason or 'its process dies'})"
        gradients = GradientAudit(call, self.unsupported, tolerance, self.is_repeatable)
        gradients.run()
        self.call, self._derivatives = gradients.call, gradients.right
        self.others.add(gradients.found)
        self.ran += gradients.ran
        self.skipped |= gradients.skipped
        self.on_finding()
        if reference := self.reference:
            differentiated = self.call
            if not self._take(
                "the reference", lambda: _against(differentiated, reference, tolerance)
            ):
                self.reference = None  # Each variant would say the same.
        if vmap.has_rule(call):
            if self.unsupported.covers(rules.VMAP, []):
                self.skipped["vmap"] = DECLARED
            elif self.is_repeatable:
                self._take("vmap", lambda: vmap.check_vmap(call, tolerance))

    def _take(self, title: str, task: Callable[[], Outcome]) -> bool:
        outcome = run_trial(eager_trial(self.call, task, f" with {title}"))
        if outcome.reason:
            self.skipped[title] = outcome.reason
            text = f"{self.call.name} was not checked with {title}: {outcome.reason}"
            self.others.unchecked.append(Unchecked("variant", text))
        else:
            self.ran.append(title)
            self.others.add(outcome)
        self.on_finding()
        return outcome.status is Status.PASSED

    def variants(self) -> None:
        args = args_of(self.call)
        args = replace(
            args, is_interpreted=self._is_interpreted, is_declared=self.unsupported.covers
        )
        checks = self.tolerance, self.is_repeatable, self.reference, self._derivatives
        pending = (VariedCall.of(self.call, each, args) for each in self._undeclared(args))
        at_once = max(_MOST_BYTES_AT_ONCE // max(self.call.nbytes, 1), 1)
        while batch := list(itertools.islice(pending, at_once)):
            trials = [VariantTrial(self.call, each, *checks).trial for each in batch]
            for varied, outcome in zip(batch, run_trials(trials), strict=True):
                said = len(self._in_variants)
                if self._passes(varied.variant, outcome):
                    self.taken.append(varied.variant)
                for each, _, _ in self._in_variants[said:]:
                    self.shown_by.setdefault(each.identity, varied.call)

    def _undeclared(self, args: CallArgs) -> Iterator[Variant]:
        for variant in variants_for(FOR_AUDIT, args):
            if self.unsupported.covers(variant.word, variant.paths):
                self.skipped[variant.title] = DECLARED
            else:
                yield variant

    def _passes(self, variant: Variant, outcome: Outcome) -> bool:
        title, word = variant.title, variant.word
        if reason := outcome.reason or _excuse(outcome.findings, variant):
            self.skipped[title] = reason
            return False
        self.ran.append(title)
        self.others.unchecked += [
            each for each in outcome.unchecked if each.code in ("reference", "contract")
        ]
        known = {each.identity for each in self.others.findings}
        found = [
            x for x in outcome.findings if x.code != rules.FAKE_REFUSES and x.identity not in known
        ]
        self._in_variants += [(each, title, word) for each in found]
        if found:
            self.on_finding()
        return not found

    def faults(self, declaration: Callable[[Sequence[str]], str]) -> Iterator[Finding]:
        """Each fault once, with all the variants that show it, and how to declare it."""
        yield from self.findings
        for each in self.others.findings:
            word = _DECLARED_BY.get(each.code)
            hint = f" If that is meant, declare it: {declaration([word])}." if word else ""
            yield replace(each, remedy=(each.remedy + hint).strip())
        for first in distinct(each for each, _, _ in self._in_variants):
            alike = [entry for entry in self._in_variants if entry[0].identity == first.identity]
            titles = "; ".join(title for _, title, _ in alike)
            words = list(dict.fromkeys(word for _, _, word in alike))
            hint = f" If the op is not meant to take these, declare them: {declaration(words)}."
            details = [f"seen with: {titles}", *first.details]
            yield replace(first, details=details, remedy=first.remedy + hint)


def _against(call: FrozenCall, reference: Callable[..., Any], tolerance: Tolerance) -> Outcome:
    try:
        return check_op_reference(call, reference, tolerance, is_made_up=False)
    except ReferenceRaisedError as error:
        return Outcome([error.finding])


def _excuse(found: list[Finding], variant: Variant) -> str:
    """Why these breaches are no fault of the op, if so."""
    codes = {each.code for each in found}
    if rules.FAKE_REFUSES in codes and (not variant.keeps_values or len(codes) == 1):
        return next(each.headline for each in found if each.code == rules.FAKE_REFUSES)
    if not variant.is_surely_valid and codes & {*rules.OUT_OF_BOUNDS, rules.RESHAPE}:
        return f"the arguments may not fit together: {found[0].headline}"
    return ""

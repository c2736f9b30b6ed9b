"""`judge`: holds one subject against another. Every verdict on values comes from here."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from harness.checks.policies import Policy, policy_of
from harness.checks.side_effects import (
    EFFECT,
    effect_differences,
    generator_differences,
    with_remedy,
)
from harness.compare.comparison import NOT_MADE, Comparison, compare_backward, place_of
from harness.compare.reruns import Reruns
from harness.compare.same_values import Side, ValueComparison
from harness.compare.snapshot import Call, passes_of
from harness.compare.tolerance import Tolerance
from harness.compare.writes import map_writes
from harness.engine.cell import Cell
from harness.engine.play import Observation
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.subjects.eager_cell import EagerCell
from harness.subjects.subject import Recorded, Subject
from harness.subjects.undefined import undefined_parts, with_undefined

_MEASURED = Tolerance()


def judge(
    expected: Subject, actual: Subject, policy: Policy, tolerance: Tolerance = _MEASURED
) -> Outcome:
    """Compares their calls, and reruns them only for what stays in doubt. Raises UserCodeError.

    Each finding is for the first call that shows it. A crash may have cut `actual` short.
    """
    judging = _Judging(expected, actual, policy, tolerance, expected.calls)
    first = judging.compare()
    if not expected.consensus.any(first.findings):
        return first
    outcome = Outcome(notes=first.notes)
    if not policy.values_only and expected.may_show_garbage():
        try:
            judging.calls = with_undefined(expected)
            outcome.unchecked += undefined_parts(judging.calls)
        except UserCodeError as error:
            text = f"Could not look for uninitialised memory, so none is excused: {error}"
            outcome.notes.append(text)
    judging.reruns = reruns = expected.reruns(judging.calls), actual.reruns(actual.calls)
    with expected.consensus.voting_on(*reruns):
        outcome.add(judging.compare())
    return outcome


@dataclass
class _Judging:
    expected: Subject
    actual: Subject
    policy: Policy
    tolerance: Tolerance
    calls: Sequence[Call]  # Those of `expected`, marked once it is known what they leave undefined.
    reruns: tuple[Reruns | None, Reruns | None] = None, None

    def compare(self) -> Outcome:
        outcome, reported = Outcome(), set[Hashable]()
        for index, pair in enumerate(zip(self.calls, self.actual.calls, strict=False)):
            if self.policy.values_only:
                own = self._values(*pair)
            else:
                own = self._everything(*pair, index, is_wrong=bool(outcome.findings))
            new = [each for each in own.findings if (each.kind, place_of(each)) not in reported]
            reported |= {(each.kind, place_of(each)) for each in new}
            label = self.expected.label(index)
            notes = [f"{x.removesuffix('.')}{label}." for x in own.notes if x not in reported]
            reported |= set(own.notes)
            outcome.add(Outcome([replace(x, call=index) for x in new], own.unchecked, notes))
        first = {(x.code, x.subject or x.sentence): x for x in reversed(outcome.unchecked)}
        outcome.unchecked = [each for each in outcome.unchecked if each in first.values()]
        return outcome

    def _paths(self, expected: Call, actual: Call, are_wanted: bool) -> list[str]:
        paths = {**expected.after.leaves, **actual.after.leaves}
        return [each for each in paths if self.policy.wanted(each, expected, actual) == are_wanted]

    def _values(self, expected: Call, actual: Call) -> Outcome:
        outcome, policy = Outcome(), self.policy
        for one, other in zip(passes_of([expected]), passes_of([actual]), strict=False):
            comparison = ValueComparison(
                Side(self.expected.name, one, self.reruns[0]),
                Side(self.actual.name, other, self.reruns[1]),
                self.tolerance,
                policy.autocast,
                policy.skipped,
                policy.wider,
            )
            outcome.add(comparison.run(self._paths(one, other, True)))
        return outcome

    def _everything(self, eager: Call, compiled: Call, index: int, is_wrong: bool) -> Outcome:
        outcome, state = Outcome(), self.expected.state
        settled = [(path, False) for path in self._paths(eager, compiled, False)]
        forward = Comparison(eager, compiled, self.tolerance, self.reruns[0], settled=settled).run()
        for each in filter(None, [forward, compare_backward(forward)]):
            outcome.add(Outcome([], each.unchecked, each.notes))
            effects = list(effect_differences(each.eager, each.compiled, state))
            outcome.findings += effects
            outcome.add(self._unexcused(each, has_other_effects=bool(effects)))
            # Other draws are no news beside other results.
            if not (is_wrong or outcome.findings or each.found):
                outcome.add(generator_differences(each.eager, each.compiled, state, index != 1))
        outcome.findings = [self._placed(x, index, eager, compiled) for x in outcome.findings]
        return outcome

    def _unexcused(self, values: Comparison, has_other_effects: bool) -> Outcome:
        outcome, state = Outcome(), self.expected.state
        for each in values.found:
            # What ops with effects were given belongs to other calls of them, if those differ.
            if each.subject in state.given and (has_other_effects or each.code == NOT_MADE):
                continue
            entries = (x(each, values.eager, values.compiled, state) for x in self.policy.excuses)
            if not (entry := next(filter(None, entries), None)):
                outcome.findings.append(each)
            elif not (has_other_effects and each.code == NOT_MADE):
                outcome.unchecked.append(entry)
        return outcome

    def _placed(self, finding: Finding, index: int, eager: Call, compiled: Call) -> Finding:
        is_written = finding.kind == "mutation" and finding.code != EFFECT
        return replace(
            with_remedy(finding, self.expected.state),
            headline=finding.headline + self.expected.label(index),
            writes=map_writes(finding.subject, eager, compiled) if is_written else None,
        )


def find_differences(cell: Cell, eager: Observation, other: Observation) -> Outcome:
    """Holds another run of the cell's calls against eager's."""
    subject = EagerCell.observed(cell, eager)
    return judge(subject, Recorded(other.calls), policy_of(cell.runner), cell.spec.tolerance)

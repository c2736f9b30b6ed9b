"""The verdict from a recording: on each stretch, and then on the ends."""

from collections.abc import Callable
from dataclasses import replace

from harness.checkpoints.recording import Recording
from harness.checks.judge import judge
from harness.checks.policies import Policy, policy_of
from harness.checks.stretch_findings import located, stretch_finding
from harness.checks.stretches import Stretches
from harness.compare.comparison import Comparison
from harness.compare.elements import BIAS, VALUES
from harness.compare.reruns import moved
from harness.compare.snapshot import Call
from harness.compare.tolerance import Tolerance
from harness.engine.cell import Cell
from harness.engine.play import Observation
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.report import Coverage
from harness.model.unchecked import Unchecked
from harness.subjects.eager_cell import EagerCell
from harness.subjects.subject import Recorded


def with_stretches(
    ends: Outcome, cell: Cell, eager: Observation, compiled: Observation, recording: Recording
) -> tuple[Outcome, Coverage]:
    """Adds the stretches' verdict to that on a cell's ends, which were held against plain eager."""
    pairs = zip(eager.passes, compiled.passes, strict=False)
    has_checkpoints = recording.calls or cell.scenario.state.has_checkpoints
    is_wanted = has_checkpoints and any(any(moved(*each)) for each in pairs)
    is_cut_short = len(compiled.passes) < len(eager.passes)
    if not cell.consensus.any(is_wanted) or cell.consensus.any(is_cut_short):
        return ends, Coverage()
    subject = EagerCell.observed(cell, eager)
    stretches = Stretches(subject, compiled.calls, recording, runs_kernels=True)
    try:
        stretches.explore()
        outcome = _judged(ends, cell, stretches)
    except UserCodeError as error:
        text = f"Only the results were compared, since eager raises on the recorded values: {error}"
        gaps = [] if ends.findings else [Unchecked("checkpoints", text)]
        return replace(ends, unchecked=[*ends.unchecked, *gaps]), Coverage()
    return outcome, stretches.replayed.trace.coverage()


def _judged(ends: Outcome, cell: Cell, stretches: Stretches) -> Outcome:
    anyone, found = cell.consensus.any, ends.findings
    is_bound = cell.spec.tolerance != Tolerance()  # Then the user has said what is near enough.
    has_wrong_values = any(each.code in (VALUES, BIAS) for each in found)
    if not anyone(has_wrong_values or not (found or is_bound)):
        return ends
    stretches.judge()
    replayed, wrong = stretches.replayed, stretches.wrong
    if anyone(found):
        return replace(ends, findings=located(found, wrong, replayed.trace, replayed.calls))
    others = [each for each in ends.unchecked if each.code != "noise"]
    if anyone(wrong):
        calls = stretches.eager.calls, stretches.compiled
        found = [stretch_finding(wrong, replayed.trace, *calls)] if wrong else []
        found = [replace(x, headline=x.headline + replayed.label(x.call)) for x in found]
        return replace(ends, findings=found, unchecked=others)
    if not anyone(replayed.trace.taken or replayed.trace.fused):
        return ends
    compiled, policy = Recorded(stretches.compiled), policy_of(cell.runner)
    last = judge(replayed, compiled, policy)
    found = [each for each in last.findings if each.code in (VALUES, BIAS)]
    if anyone(found):  # Compiled code need not have used those results, or all of them.
        last = judge(stretches.with_last_checkpoints_run(), compiled, policy)
        found = [x for x in found if any(x.subject == y.subject for y in last.findings)]
    gaps = [*stretches.unchecked, *(each for each in last.unchecked if each.code == "noise")]
    found = located(found, None, replayed.trace, replayed.calls)
    return replace(ends, findings=found, unchecked=[*others, *gaps])


def judge_replay(
    stretches: Stretches,
    compiled: Call,
    policy: Policy,
    amended: Callable[[Call], Call] = lambda call: call,
    tolerance: Tolerance = Tolerance(),  # noqa: B008
) -> Outcome:
    """Judges one call that eager has made only as a replay. That has been explored already."""
    stretches.compiled = [compiled]
    stretches.judge()
    replayed, wrong = stretches.replayed, stretches.wrong
    replayed.calls = list(map(amended, replayed.calls))
    if not wrong:
        ends = judge(replayed, Recorded([compiled]), policy, tolerance)
        found = located(ends.findings, None, replayed.trace, replayed.calls)
        return replace(ends, findings=found, unchecked=[*stretches.unchecked, *ends.unchecked])
    # The values of the results are that fault's, and need no verdict of their own.
    layouts = Comparison(replayed.calls[0], compiled, Tolerance()).run()
    others = [each for each in layouts.found if each.kind in ("metadata", "aliasing")]
    has_taken_kernels = any(each.checkpoint.is_kernel for each in replayed.plan.calls.values())
    own = replayed.calls if has_taken_kernels else stretches.on_its_own()
    found = [stretch_finding(wrong, replayed.trace, own, [compiled], has_taken_kernels)]
    return Outcome([*found, *others])

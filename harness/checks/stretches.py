"""Judges each stretch between checkpoints, and finds the first one that is wrong.

Eager goes on from every recorded result, even where the operands differ. So a fault shows once, in
its own stretch. Operands that differ are none if the compiled code makes up for it, or if it has
no effect: then eager runs that call itself, and the stretch is longer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from harness._torch.ops.library import Op
from harness.checkpoints.exploring import Explorer
from harness.checkpoints.matching import Matcher, Pairer
from harness.checkpoints.recording import RecordedCall, Recording
from harness.checkpoints.replaying import Plan, Replayer, dense_copy
from harness.checkpoints.trace import Meeting, Spot
from harness.checks.judge import judge
from harness.checks.policies import Policy
from harness.compare.effects import Effect, effect_of
from harness.compare.elements import BIAS, VALUES
from harness.compare.snapshot import Call, passes_of
from harness.model.findings import Finding
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.replayed import Operands, Replayed, as_call
from harness.subjects.subject import Recorded, Subject

_NEXT_VALUES = 4  # How many meetings after a difference are looked at, for the first that it moves.


@dataclass(frozen=True)
class WrongStretch:
    meeting: Meeting
    difference: Finding  # Of the value at its end.


@dataclass
class Stretches:
    eager: Subject
    compiled: Sequence[Call]
    recording: Recording
    runs_kernels: bool
    # Whether a recorded kernel may run, on other operands.
    may_run: Callable[[RecordedCall], bool] = lambda call: True
    # Whether a kernel's recorded call may stand for one with another layout or precision.
    takes_any_layout: Callable[[Op], bool] = lambda op: False
    judges_draws: bool = True  # Whether both sides draw the same random numbers.
    wrong: WrongStretch | None = None
    unchecked: list[Unchecked] = field(default_factory=list)
    explorer: Explorer = field(init=False)
    replayed: Replayed = field(init=False)

    def explore(self) -> None:
        """Runs eager against the recording. Raises UserCodeError."""
        matcher = Matcher(self.recording.calls, (), self.takes_any_layout)
        self._explore(Plan(self.recording, self.runs_kernels), matcher)
        if self.eager.consensus.any(matcher.mistaken):
            matcher = Matcher(self.recording.calls, matcher.mistaken, self.takes_any_layout)
            self._explore(Plan(self.recording, self.runs_kernels), matcher)
        plan, trace = self.replayed.plan, self.replayed.trace
        # A product that the backward pass computes again has no other counterpart.
        has_gaps = trace.taken != trace.checkpoints
        unused = [each for each in matcher.unused if each.checkpoint.is_kernel or has_gaps]
        lent = self.recording.lent
        pairer = Pairer(unused, lambda each: each.untyped_storage().data_ptr() in lent)
        if self.eager.consensus.any(unused):
            self._explore(plan, pairer=pairer)
            if self.eager.consensus.any(pairs := pairer.pairs()):
                self._explore(replace(plan, values=pairs))

    def _explore(
        self, plan: Plan, matcher: Matcher | None = None, pairer: Pairer | None = None
    ) -> None:
        plan = replace(plan, kinks=None if plan.kinks is None else set())
        self.explorer = Explorer(plan, self.eager.places(), matcher, pairer)
        calls = self.eager.explore(self.explorer)
        self.replayed = Replayed(self.eager, plan, calls, self.explorer.trace)

    def judge(self) -> None:
        """Fills in `wrong`, or leaves `replayed` under a plan whose every value agrees."""
        consensus = self.eager.consensus
        while consensus.any(wrong := self._first_wrong()):
            plan = self.replayed.plan
            if consensus.any(wrong and wrong.meeting.call.is_backward and plan.kinks):
                # Compiled code may have computed them again, with other rounding.
                self._explore(replace(plan, kinks=None))
                continue
            group = self._group(wrong.meeting) if wrong else []
            is_excused = self._is_excused(group)
            if consensus.any(wrong and not is_excused):
                self.wrong = None if is_excused else wrong
                return
            # A pass does the same in each layer.
            lines = set(map(self._line, group))
            alike = [each for each in self._doubts() if self._line(each) in lines]
            self._explore(self.replayed.plan.without([x for each in alike for x in each.spots]))

    def _doubts(self) -> list[Meeting]:
        doubts = (each for each in self.replayed.trace.meetings if not each.closeness.agrees)
        return [each for each in doubts if self.judges_draws or not each.is_drawn]

    def _line(self, meeting: Meeting) -> object:
        step = self.replayed.trace.steps[
            meeting.spots[0][0] if meeting.maker is None else meeting.maker
        ]
        return (
            meeting.call.checkpoint.key,
            meeting.spots[0][1],
            step.op,
            step.place.file,
            step.place.line,
        )

    def _first_wrong(self) -> WrongStretch | None:
        doubts, self.unchecked = self._doubts(), []
        # The first alone, since after a fault many more may be in doubt.
        for some in (doubts[:1], doubts[1:]):
            if not self.eager.consensus.any(some):
                break
            compiled = as_call(some, [dense_copy(each.recorded) for each in some])
            outcome = judge(Operands(self.replayed, some), Recorded([compiled]), Policy())
            found = {x.subject: x for x in outcome.findings if x.code in (VALUES, BIAS)}
            self.unchecked += [x for x in outcome.unchecked if x.code in ("noise", "tolerance")]
            wrong = next((WrongStretch(x, found[x.name]) for x in some if x.name in found), None)
            if self.eager.consensus.any(wrong):
                return wrong
        return None

    def _following(self, meetings: Sequence[Meeting]) -> list[tuple[Meeting, list[int]]]:
        """Returns the first stretches that take the results of those checkpoints."""
        trace, steps = self.replayed.trace, {step for x in meetings for step, _ in x.spots}
        found = []
        for meeting in trace.meetings:
            is_later = meeting not in meetings and meeting.spots[0][0] > min(
                steps, default=math.inf
            )
            if is_later and (before := trace.ancestors([meeting.maker])) & steps:
                found.append((meeting, sorted(before)))
            if len(found) == _NEXT_VALUES:
                break
        return found

    def _group(self, first: Meeting) -> list[Meeting]:
        """Returns the differences that are judged together: one may make up for another."""
        own, following = {step for step, _ in first.spots}, self._following([first])
        later = self._doubts()[self._doubts().index(first) :]
        steps = own | set(following[0][1]) if following else None
        return [
            each
            for each in later
            if steps is None or any(step in steps for step, _ in each.spots)
            if each is first or not any(each is other for other, _ in following)
        ]

    def _is_excused(self, group: Sequence[Meeting]) -> bool:
        """Has eager make those calls on its own operands, the recorded ones, and a mixture."""
        kernels = (x.call for x in group if x.call.checkpoint.is_kernel and not x.is_result)
        if self.eager.consensus.any(not all(map(self.may_run, kernels))):
            return False
        spots = [spot for each in group for spot in each.spots]
        following = [each for each, _ in self._following(group)]
        try:
            runs = [self._values(dict.fromkeys(spots, x), following) for x in (0, 1, 0.5)]
        except UserCodeError:
            return False
        theirs = [*(each.recorded.cpu() for each in following), *self._ends(self.compiled)]
        are_gradients = [each.call.is_backward for each in following]
        are_gradients += [
            x.is_backward for x in passes_of(self.replayed.calls) for _ in x.after.leaves
        ]
        found = (effect_of(*each) for each in zip(theirs, *runs, strict=True))
        effects = [(x, y) for x, y in zip(found, are_gradients, strict=True) if x]
        if not effects or effects[0][0] is Effect.MADE_UP:
            return True
        # A norm may undo it for one of a value's users alone. A gradient may be all noise.
        is_kept = any(x is Effect.KEPT and not is_gradient for x, is_gradient in effects)
        return effects[0][0] is Effect.HARMLESS and not is_kept

    def _values(
        self, mixed: dict[Spot, float], following: Sequence[Meeting]
    ) -> list[torch.Tensor | None]:
        spots = [each.spots[0] for each in following]
        replayer = Replayer(self.replayed.plan, wanted=set(spots), mixed=mixed)
        calls = self.eager.explore(replayer)
        return [*map(replayer.copies.get, spots), *self._ends(calls)]

    def _ends(self, calls: Sequence[Call]) -> list[torch.Tensor | None]:
        others = passes_of(calls)
        return [
            others[index].after.numbers(path) if index < len(others) else None
            for index, each in enumerate(passes_of(self.replayed.calls))
            for path in each.after.leaves
        ]

    def with_last_checkpoints_run(self) -> Replayed:
        """Returns a replay in which eager makes the calls whose results go straight to the ends."""
        trace = self.replayed.trace
        plan = self.replayed.plan.without([(step, "") for step in trace.ancestors(trace.ends)])
        return Replayed(self.eager, plan, self.eager.explore(Replayer(plan)), trace)

    def on_its_own(self) -> Sequence[Call]:
        """Runs eager with its own products."""
        return self.eager.explore(Replayer(replace(self.replayed.plan, calls={}, values={})))

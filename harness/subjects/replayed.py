"""Subjects that go on from a recording at each checkpoint."""

from collections.abc import Sequence

from harness._torch.ops.dispatching import EveryOp
from harness.checkpoints.replaying import Plan, Replayer
from harness.checkpoints.trace import Meeting, Trace
from harness.compare.snapshot import Call, Snapshot
from harness.subjects.subject import Subject


class Replayed(Subject):
    """Eager's calls under a plan. Only what lies after the last checkpoints can differ."""

    def __init__(self, eager: Subject, plan: Plan, calls: Sequence[Call], trace: Trace) -> None:
        super().__init__(eager.name, eager.state, eager.consensus)
        self.eager, self.plan, self.calls, self.trace = eager, plan, calls, trace

    def run(self, mode: EveryOp) -> Sequence[Call]:
        return self.eager.run(EveryOp(Replayer(self.plan, mode.around), mode.fill))

    def may_show_garbage(self) -> bool:
        return self.eager.may_show_garbage()

    def label(self, index: int) -> str:
        return self.eager.label(index)


class Operands(Subject):
    """Some of the values at which a replay meets the recording, as if one call returned them.

    A rerun nudges only the ops that go into them.
    """

    def __init__(self, replayed: Replayed, meetings: Sequence[Meeting]) -> None:
        super().__init__(replayed.name, consensus=replayed.consensus)
        self._replayed, self._meetings = replayed, meetings
        self.calls = [as_call(meetings, [each.eager for each in meetings])]

    def run(self, mode: EveryOp) -> Sequence[Call]:
        replayed, spots = self._replayed, [each.spots[0] for each in self._meetings]
        focus = replayed.trace.ancestors(each.maker for each in self._meetings)
        replayer = Replayer(replayed.plan, mode.around, focus, set(spots))
        replayed.eager.run(EveryOp(replayer, mode.fill))
        return [as_call(self._meetings, [replayer.copies.get(each) for each in spots])]

    def may_show_garbage(self) -> bool:
        return self.consensus.any(
            self._replayed.may_show_garbage() or self._replayed.trace.allocates
        )


def as_call(meetings: Sequence[Meeting], values: Sequence[object]) -> Call:
    named = dict(zip((each.name for each in meetings), values, strict=True))
    is_backward = all(each.call.is_backward for each in meetings)
    return Call(
        Snapshot(),
        Snapshot.of(named.items()),
        set(named),
        is_backward=is_backward,
        is_replayed=True,
    )

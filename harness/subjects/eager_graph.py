"""One call of a watched graph, or its backward pass, as its eager twin makes it."""

from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from harness._torch.ops.dispatching import EveryOp
from harness._torch.ops.places import Places
from harness.capture.state import State
from harness.checkpoints.replaying import Replayer
from harness.compare.snapshot import Call
from harness.subjects.subject import Subject


class EagerGraph(Subject):
    def __init__(
        self,
        graph: GraphModule | None,  # None if it runs the Python function.
        again: Callable[[EveryOp], Call],
        explore: Callable[[Replayer], Call],
        state: State,
    ) -> None:
        super().__init__("eager", state)
        self._graph, self._again, self._explore = graph, again, explore

    def run(self, mode: EveryOp) -> Sequence[Call]:
        return [self._again(mode)]

    def explore(self, replayer: Replayer) -> Sequence[Call]:
        return [self._explore(replayer)]

    def places(self) -> Places:
        return Places(self._graph)

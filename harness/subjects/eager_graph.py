"""One call of a watched graph, or its backward pass, as its eager twin makes it."""

from collections.abc import Callable, Sequence

from harness._torch.ops.dispatching import EveryOp
from harness.capture.state import State
from harness.compare.snapshot import Call
from harness.subjects.subject import Subject


class EagerGraph(Subject):
    def __init__(self, first: Call, again: Callable[[EveryOp], Call], state: State) -> None:
        super().__init__("eager", state)
        self.calls, self._again = [first], again

    def run(self, mode: EveryOp) -> Sequence[Call]:
        return [self._again(mode)]

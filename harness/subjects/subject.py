"""`Subject`: something that can be run in eager again and again, and may have state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property

from harness._torch.ops.dispatching import EveryOp
from harness._torch.ops.places import Places
from harness._torch.tensors import fill_with_zeros
from harness.capture.state import State
from harness.checkpoints.replaying import Replayer
from harness.compare.reruns import Reruns
from harness.compare.snapshot import Call, passes_of
from harness.engine.play import Wrap
from harness.model.consensus import ALONE, Consensus


class Subject(ABC):
    """One side of a comparison: a cell, a call of an op, or a watched graph."""

    def __init__(self, name: str, state: State | None = None, consensus: Consensus = ALONE) -> None:
        self.name = name  # For messages: "eager", "reference".
        self.state, self.consensus = state or State(), consensus

    @abstractmethod
    def run(self, mode: EveryOp) -> Sequence[Call]:
        """Makes the calls under the mode, from the same start each time. Raises UserCodeError."""

    @cached_property
    def calls(self) -> Sequence[Call]:
        """The run that is compared."""
        return self.run(EveryOp(fill=fill_with_zeros))

    def explore(self, replayer: Replayer) -> Sequence[Call]:
        """Makes the calls under a replay that may take ways which no run has taken yet."""
        return self.run(EveryOp(replayer, fill_with_zeros))

    def places(self) -> Places:
        return Places()

    def reruns(self, calls: Sequence[Call]) -> Reruns:
        """Returns what measures the rounding noise of `calls`, when it is asked to."""
        return Reruns(passes_of(calls), lambda mode: passes_of(self.run(mode)), self.consensus)

    def may_show_garbage(self) -> bool:
        """Returns whether what it leaves can depend on uninitialised memory."""
        return self.state.allocates

    def label(self, index: int) -> str:
        """Returns the words that follow a finding in that call."""
        return ""


class Replaceable(Subject):
    """A subject whose calls can be made to another function, such as a reference."""

    @abstractmethod
    def with_function(self, wrap: Wrap, name: str) -> Replaceable:
        """Returns the same calls, made to what `wrap` makes of the function."""

    @abstractmethod
    def with_roots(self, roots: Sequence[Collection[str]]) -> Replaceable:
        """Returns the same calls, whose backward passes each start from these paths alone."""


class Recorded(Subject):
    """Calls that compiled code has made. They are judged by eager's noise, and never repeated."""

    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__("compiled")
        self.calls = calls

    def run(self, mode: EveryOp) -> Sequence[Call]:
        raise NotImplementedError("Compiled code is not run under a mode.")

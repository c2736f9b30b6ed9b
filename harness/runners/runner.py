"""`Runner`: one way to run a function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from harness.graphs.compilation import Compilation
from harness.model.findings import Finding
from harness.model.modes import AXES, Mode, matrix
from harness.model.unchecked import Unchecked

Function = Callable[..., Any]


@dataclass(frozen=True)
class InputSummary:
    """What a runner needs to know of a case's arguments."""

    order: Sequence[str] = ()  # The names of the function's parameters.
    is_marked_dynamic: bool = False
    resizable: Sequence[str] = ()  # The paths of the tensors whose sizes torch can make symbolic.
    has_nested: bool = False  # A nested tensor's ragged size is symbolic in every mode.


@dataclass(frozen=True)
class Settings:
    """What a runner is told about a cell."""

    mode: Mode
    calls: int
    inputs: InputSummary
    inductor_config: Mapping[str, object]
    dynamo_config: Mapping[str, object]
    allows_graph_breaks: bool
    cuda_graphs: bool


@dataclass(frozen=True)
class Suspect:
    """Where a cell first goes wrong. A runner's is named if all simpler ones are right."""

    stage: str
    place: str  # In words.
    details: Sequence[str]
    graphs: Sequence[str] = ()  # The stages to show.
    is_torchs: bool = True
    culprit: str = ""


@dataclass(frozen=True, kw_only=True)
class Runner(ABC):
    name: str  # The first word of its modes.
    axes: Sequence[str] = tuple(AXES)
    stages: Sequence[str] = ()  # The graphs that it must log.
    simpler: Runner | None = None  # The next one for blame to try.
    suspect: Suspect | None = None  # Without one, blame names the runner itself.
    may_use_inductor: bool = True
    may_rewrite: bool = False  # Whether it may edit Dynamo's graph.

    @property
    def modes(self) -> list[Mode]:
        return matrix([self.name], self.axes)

    @property
    def generates_code(self) -> bool:
        return "post_grad" in self.stages

    def configured(self, settings: Settings) -> AbstractContextManager[object]:
        """A context that holds while the function is wrapped and called."""
        return nullcontext()

    @abstractmethod
    def wrap(self, function: Function, settings: Settings) -> Function:
        """Returns what is called in the place of the function."""

    @abstractmethod
    def source(self, settings: Settings, expression: Callable[[object], str]) -> list[str]:
        """Returns a reproducer's statements for `configured`, and last an expression for `wrap`.

        `expression` gives the source of a value, and adds its definition to the script.
        """

    @abstractmethod
    def confirm(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[Finding]:
        """Yields each way in which the mode did not take effect, with the fault on the setup."""

    def notes(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[str]:
        return ()

    def unchecked(self, compilations: Sequence[Compilation], mode: Mode) -> Iterable[Unchecked]:
        """Yields each part of the mode that did not apply, by nobody's fault."""
        return ()

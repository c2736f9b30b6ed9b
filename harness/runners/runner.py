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
    calls: int = 0  # How many the case makes.


@dataclass(frozen=True)
class Settings:
    """What a runner is told about a cell."""

    mode: Mode
    inputs: InputSummary
    configs: Mapping[str, Mapping[str, object]]  # Under "inductor", "dynamo" and "functorch".
    allows_graph_breaks: bool
    cuda_graphs: bool

    @property
    def v2(self) -> bool | None:
        """None leaves the version of auto-functionalization as it is."""
        return self.mode.v2 if self.mode.functionalization else None


@dataclass(frozen=True)
class Suspect:
    """Where a cell first goes wrong. A runner's is named if all simpler ones are right."""

    stage: str
    place: str  # In words.
    details: Sequence[str]
    graphs: Sequence[str] = ()  # The stages to show.
    is_torchs: bool = True
    culprit: str = ""
    step: str = ""  # The pass, where the culprit is one of its patterns.

    @property
    def is_located(self) -> bool:
        """Whether reruns with less of the compiler have singled it out."""
        return self.stage not in ("unknown", "op")


@dataclass(frozen=True, kw_only=True)
class Runner(ABC):
    name: str  # The first word of its modes.
    axes: Sequence[str] = tuple(AXES)
    stages: Sequence[str] = ()  # The graphs that it must log.
    simpler: Runner | None = None  # The next one for blame to try.
    suspect: Suspect | None = None  # Without one, blame names the runner itself.
    may_use_inductor: bool = True
    may_rewrite: bool = False  # Whether it may edit Dynamo's graph.
    has_golden: bool = True
    no_backward: str = ""  # Says that it has no backward pass, if it has none.
    is_exported: bool = False  # It runs no Python, and its results are its own to lay out.
    # Whether torch decides the shapes, and may break the graph. It then gets every size.
    is_automatic: bool = False
    uses_caches: bool = False  # torch's own, of graphs.
    varies_calls: bool = False  # Whether it also gets later calls that differ from the first.
    restarts: bool = False  # Whether a second process repeats it, from the first one's cache.
    cache_folder: str = ""  # Without one, each run has a new cache.

    @property
    def modes(self) -> list[Mode]:
        return matrix([self.name], self.axes)

    @property
    def generates_code(self) -> bool:
        return "post_grad" in self.stages

    @property
    def can_skip_passes(self) -> bool:
        """Whether blame can rerun it with part of the compiler. If not, it goes to `simpler`."""
        return not (self.uses_caches or self.is_exported)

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

    def without_guards(self) -> Runner | None:
        """Returns the runner as users have it, if this one does the checking of sizes for them."""
        return None

    def exemption(self, finding: Finding, eager: Any, compiled: Any) -> Unchecked | None:
        """Returns an entry in the place of a difference between two calls that it has by design."""
        return None

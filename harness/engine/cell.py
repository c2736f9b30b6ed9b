"""`Cell`: a case in a mode. With it, the options and expectations that it is made from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch

from harness.capture.state import State
from harness.compare.tolerance import Tolerance
from harness.engine.play import Observation, Observer, Wrap, play
from harness.engine.scenario import Inputs, Params, Scenario
from harness.engine.target import Target
from harness.graphs.compilation import Compilation
from harness.model.consensus import ALONE, Consensus
from harness.model.findings import Finding
from harness.model.known_bugs import KnownBug
from harness.model.modes import Mode, Selector, named_by
from harness.runners.eager import EAGER_RUNNER
from harness.runners.runner import InputSummary, Runner, Settings

_T = TypeVar("_T")


@dataclass(frozen=True)
class Compiled:
    """What compiling a cell has left for an expectation to judge."""

    compilations: Sequence[Compilation]
    graph_breaks: Mapping[str, str]  # The reason, by file and line.
    observed: Any = None  # What that expectation's `observe` returned.


@dataclass(frozen=True, eq=False)
class Expectation(ABC):
    """What a case is for. Unlike a golden, no flag rewrites it."""

    modes: Selector | None
    can_be_idle: ClassVar[bool] = True  # False if other modes see to it by themselves.

    def applies_in(self, mode: Mode) -> bool:
        return True

    def holds_by_default_in(self, runner: Runner) -> bool:
        """Whether it holds in the runner's modes, if it names none."""
        return runner.generates_code or runner.may_rewrite

    def states_count_of(self, op: str) -> bool:
        """Whether it pins how often a pass or backend leaves the op, given by its bare name."""
        return False

    def observe(self, compiled: Compiled, play_again: Callable[[Observer], object]) -> object:
        """Watches further calls of the compiled function, if the graphs are not enough."""
        return None

    @abstractmethod
    def judge(self, cell: Cell, compiled: Compiled) -> Finding | None:
        """Returns what is wrong, if anything."""


class Shared(dict[Hashable, Any]):
    """What the cells of a case have worked out. It stays in its process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, ()

    def latest(self) -> dict[Hashable, Any]:
        """A place for what is as large as the case's results. Only one case has it at a time."""
        if not _latest or _latest[0][0] is not self:
            _latest[:] = [(self, {})]
        return _latest[0][1]


_latest: list[tuple[Shared, dict[Hashable, Any]]] = []


@dataclass(frozen=True)
class Spec:
    """The options of a case, validated, for one set of params."""

    params_id: str
    params: Params
    marks: Sequence[Any]  # From `pytest.param`.
    inputs: list[Inputs]
    modes: list[Mode]
    has_own_modes: bool
    standard: list[Mode]  # What that word means for this case.
    runners: Mapping[str, Runner]
    tolerance: Tolerance
    configs: Mapping[str, Mapping[str, object]]  # Under "inductor", "dynamo" and "functorch".
    expectations: list[tuple[Expectation, list[Mode]]]
    known_bugs: list[tuple[KnownBug, list[Mode]]]  # Only those of the running torch.
    blame: bool
    allows_graph_breaks: bool
    device: str  # The one to run on.
    only_device: str | None
    cuda_graphs: bool
    state: Callable[[], object] | None
    unchecked: str | None  # None leaves it to --harness-unchecked.
    autocast: torch.dtype | None
    strict: bool  # Whether a torch bug that only a variant shows is a failure.
    unsupported: Set[str]  # The variants to leave out.
    reference: Target | None
    ranks: int | None
    rank_timeout: float
    sharing: bool
    repeats_first_call: bool = True

    @property
    def passes_rank(self) -> bool:
        return bool(self.ranks) and "rank" in self.inputs[0].kwargs and "rank" not in self.params

    @property
    def possible_modes(self) -> list[Mode]:
        """Those that some run may choose."""
        if self.has_own_modes:
            return self.modes
        return [mode for runner in self.runners.values() for mode in runner.modes]

    def modes_in_run(self, selector: Sequence[str]) -> list[Mode]:
        """The case's modes under --harness-modes."""
        everything = [mode for runner in self.runners.values() for mode in runner.modes]
        named = named_by(selector, self.standard, everything)
        return [mode for mode in named if mode in self.possible_modes]

    @property
    def passes(self) -> Mapping[str, Sequence[object]]:
        """The case's own passes, by the setting that holds them."""
        held = {
            name: list(filter(callable, value if isinstance(value, list | tuple) else [value]))
            for name, value in self.configs["inductor"].items()
        }
        return {name: each for name, each in held.items() if each}

    def without_passes(self) -> Spec:
        kept = {k: value for k, value in self.configs["inductor"].items() if k not in self.passes}
        return replace(self, configs={**self.configs, "inductor": kept})

    @property
    def inductor_modes(self) -> list[Mode]:
        return [mode for mode in self.modes if self.runners[mode.runner].may_use_inductor]

    def cells(self, target: Target, name: str) -> dict[Mode, Cell]:
        """Each v2 comes just before its v1, which its compile may serve."""
        shared, pairs = Shared(), [mode._replace(functionalization="") for mode in self.modes]
        modes = sorted(
            self.modes, key=lambda x: (pairs.index(x._replace(functionalization="")), not x.v2)
        )
        return {m: Cell(target, name, self, m, self.runners[m.runner], shared) for m in modes}

    def idle_expectations(self) -> list[str]:
        return [
            f"expect[{index}] applies to none of the modes that run, so it is never checked. An "
            "expectation holds in the inductor modes unless its own modes= names aot_eager."
            for index, (each, modes) in enumerate(self.expectations)
            if each.can_be_idle and not set(modes) & set(self.modes)
        ]


@dataclass(frozen=True, eq=False)
class Cell:
    target: Target
    name: str  # What the canonical graphs call the function.
    spec: Spec
    mode: Mode
    runner: Runner
    shared: Shared = field(repr=False)
    consensus: Consensus = ALONE
    is_refused: bool = False  # Eager raises, and all that is asked is whether compiled code does.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scenario"}

    @property
    def label(self) -> str:
        return "-".join(filter(None, [self.spec.params_id, str(self.mode)]))

    @property
    def expectations(self) -> list[Expectation]:
        return [each for each, modes in self.spec.expectations if self.mode in modes]

    @property
    def known_bugs(self) -> list[KnownBug]:
        marks = (bug for bug, modes in self.spec.known_bugs if self.mode in modes)
        return [bug for bug in marks if bug.device in (None, self.spec.device)]

    @cached_property
    def scenario(self) -> Scenario:
        """The cell's calls. Some bugs show only on a second call, or at a new size."""
        spec, runner = self.spec, self.runner
        sizes = spec.inputs if self.mode.dynamic or runner.is_automatic else spec.inputs[:1]
        can_record = spec.device == "cuda" and runner.may_use_inductor and not runner.is_exported
        graphs = spec.cuda_graphs and can_record
        # For CUDA graphs, one call warms up, one records, and two replay.
        calls = [sizes[0], *sizes] if spec.repeats_first_call else sizes
        calls = [each for each in sizes for _ in range(4)] if graphs else calls
        inference = self.mode.inference
        state = self.once((State, inference), lambda: State(spec.state))
        settings = spec.device, inference, graphs, state, spec.autocast, runner.no_backward
        return Scenario(self.target, spec.params, calls, *settings, self.consensus)

    def settings(self, inputs: InputSummary) -> Settings:
        spec, scenario = self.spec, self.scenario
        # It is what mode="reduce-overhead" sets, and also reaches a backend that calls compile_fx.
        graphs = {"triton.cudagraphs": True} if scenario.cuda_graphs else {}
        return Settings(
            self.mode,
            inputs,
            {**spec.configs, "inductor": {**graphs, **spec.configs["inductor"]}},
            spec.allows_graph_breaks or self.runner.is_automatic,
            scenario.cuda_graphs,
        )

    def under(self, runner: Runner) -> Cell:
        """The same calls through another runner, with no expectation and no known bug."""
        spec = replace(self.spec, expectations=[], known_bugs=[])
        return replace(self, spec=spec, mode=self.mode._replace(runner=runner.name), runner=runner)

    def in_brief(self, finding: Finding, ends_only: bool = True) -> Cell:
        """The cell with no more calls and reruns than it takes to see that finding again."""
        tolerance = replace(self.spec.tolerance, is_brief=ends_only)
        spec = replace(self.spec, tolerance=tolerance, repeats_first_call=finding.call > 0)
        return replace(self, spec=spec, shared=Shared())

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """A result that the first cell of the case to ask for it makes for all."""
        if key not in self.shared:
            self.shared[key] = make()
        result: _T = self.shared[key]
        return result

    def longest(self, inference: bool) -> Cell:
        """The case's cell that makes the most calls, in that grad mode if it has one."""
        others = {m: self.spec.runners[m.runner] for m in self.spec.modes if m != self.mode}
        runners = {self.mode: self.runner, **others}

        def reach(mode: Mode) -> tuple[bool, ...]:
            has_all_sizes = mode.dynamic or runners[mode].is_automatic
            return mode.inference == inference, has_all_sizes, not runners[mode].no_backward

        mode = max(runners, key=reach)
        return self if mode == self.mode else replace(self, mode=mode, runner=runners[mode])

    def play_eager(
        self, scenario: Scenario | None = None, wrap: Wrap = lambda plain: plain, **options: Any
    ) -> Observation:
        """Plays the cell's scenario, or a variant of it, in eager. Takes the options of `play`."""
        settings = self.settings(InputSummary())
        with EAGER_RUNNER.configured(settings):
            return play(
                scenario or self.scenario,
                lambda function: wrap(EAGER_RUNNER.wrap(function, settings)),
                **options,
            )

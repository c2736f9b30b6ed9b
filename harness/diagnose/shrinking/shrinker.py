"""Finds a small part of a failing graph that fails in the same way, and makes it smaller still.

Each program that is accepted shows the same symptom, with the same part of the compiler, and does
not show it with less. Only trials run made-up inputs, each in another process.
"""

import functools
import io
import logging
import math
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace

from harness._torch.compiler.passes import replaying
from harness.checks.cell_run import cell_trial, result_of
from harness.checks.contracts import rules
from harness.checks.contracts.of_case import check_contracts
from harness.checks.restarting import run_with_restart
from harness.checks.side_effects import EFFECT
from harness.checks.stretch_findings import STRETCH
from harness.checks.verdict import CellResult
from harness.compare.elements import ROUNDING, UNREPEATABLE
from harness.diagnose.reproducer.literals import MOST_ELEMENTS
from harness.diagnose.shrinking import simplifying, starts
from harness.diagnose.shrinking.cutting import Candidate
from harness.diagnose.shrinking.graph_programs import graph_programs
from harness.diagnose.shrinking.program import Program
from harness.diagnose.shrinking.python_programs import python_programs
from harness.diagnose.shrinking.simplifying import Simplifier
from harness.diagnose.shrinking.tidying import tidied
from harness.diagnose.symptoms import symptom_of
from harness.engine.cell import Cell
from harness.engine.crashes import cell_death
from harness.execute.choosing import safest_executor, start_compiler
from harness.execute.trials import Trial, run_trial, run_trials
from harness.model.findings import DIED, NOT_REFUSED, Finding
from harness.model.outcome import Outcome
from harness.runners.runner import Runner

_SHARE_FOR_DATA = 0.25  # Of the time. No script is written while the user's data are untried.
_GRACE = 120  # Seconds that a trial may take once it has begun.
_LATE = "the time is up"
_DATA = (simplifying.made_up_data, simplifying.less_data)


@dataclass(frozen=True)
class Rung:
    """So much of the compiler."""

    runner: Runner
    replays: bool = False  # Inductor's final graph runs op by op, and no kernel is built.

    def run(self, cell: Cell) -> CellResult:
        with replaying(None) if self.replays else nullcontext():
            return run_with_restart(cell.under(self.runner))


@contextmanager
def _quietly() -> Iterator[None]:
    """What torch and a pass say of programs that the user has never written would only mislead."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def rungs_of(runner: Runner) -> list[Rung]:
    """The whole runner first."""
    below = rungs_of(runner.simpler) if runner.simpler else []
    has_replay = runner.can_skip_passes and runner.may_use_inductor
    return [Rung(runner), *([Rung(runner, True)] if has_replay else []), *below]


@dataclass(frozen=True)
class Failing:
    program: Program
    finding: Finding
    result: CellResult
    place: int = 0  # Among the candidates.

    @property
    def is_writable(self) -> bool:
        """Whether a script can hold its data."""
        sizes = (len(x.data) for _, _, x in self.program.tensors if x.data is not None)
        return max(sizes, default=0) <= MOST_ELEMENTS


@dataclass(frozen=True)
class Shrunk:
    small: Failing | None
    is_cut_short: bool = False


def _harms_memory(cell: Cell) -> bool:
    """Whether a kernel leaves its arguments, as one may at a size that it was never meant for."""
    return any(each.code in rules.OUT_OF_BOUNDS for each in check_contracts(cell).findings)


def is_same_failure(one: Finding, other: Finding) -> bool:
    if other.code in (ROUNDING, UNREPEATABLE, EFFECT) or symptom_of(one) != symptom_of(other):
        return False
    is_exact = one.kind in ("metadata", "aliasing") or NOT_REFUSED in (one.code, other.code)
    return one.code == other.code or not is_exact


@dataclass
class Shrinker:
    cell: Cell
    finding: Finding
    seconds: float
    _start: float = field(default_factory=time.time)
    _share: float = 1 - _SHARE_FOR_DATA
    _tried: set[tuple[str, int]] = field(default_factory=set)
    _history: list[Failing] = field(default_factory=list)
    _level: int = 0  # The rung on which candidates are tried.
    _is_cut_short: bool = False

    @functools.cached_property
    def _rungs(self) -> list[Rung]:
        return rungs_of(self.cell.runner)

    @_quietly()
    def shrink(self, graphs: Sequence[Program] = ()) -> Shrunk:
        """Without `graphs`, it traces the cell for them."""
        safest_executor().warm_up(start_compiler, self.cell.runner.may_use_inductor)
        if not self._find_start(graphs):
            return Shrunk(None, is_cut_short=self._is_cut_short)
        while self._level + 1 < len(self._rungs) and self._fails(self._best, self._level + 1):
            self._level += 1
        self._simplify(simplifying.fewer_calls)
        self._fewer_ops()
        self._fewer_repeats()
        self._simplify(simplifying.plainer_mode, simplifying.fewer_settings)
        self._simplify(simplifying.made_up_data)
        self._simplify(simplifying.plainer_inputs, simplifying.smaller_sizes)
        self._fewer_ops()
        was_cut_short, self._share, self._is_cut_short = self._is_cut_short, 1, False
        self._simplify(*_DATA)
        has_tried_data = not self._is_cut_short
        self._simplify(simplifying.plainer_inputs, simplifying.smaller_sizes)
        self._is_cut_short |= was_cut_short
        return self._finished(has_tried_data)

    @_quietly()
    def in_this_mode(self, program: Program) -> Failing | None:
        """Runs a program that was shrunk in another mode."""
        return self._run(replace(program, like=replace(self.cell, spec=program.like.spec)), 0)

    def _run(self, program: Program, level: int, is_brief: bool = False) -> Failing | None:
        cell = program.cell.in_brief(self.finding) if is_brief else program.cell
        trial = cell_trial(functools.partial(self._rungs[level].run, cell))
        result = result_of(cell, run_trial(trial))
        return Failing(program, found, result) if (found := self._same_in(result)) else None

    @property
    def _best(self) -> Program:
        return self._history[-1].program

    def _find_start(self, given: Sequence[Program]) -> bool:
        call, lowest = self.finding.call, len(self._rungs) - 1
        call = 0 if self.finding.code == DIED else call
        graphs = given or list(graph_programs(self.cell, call))

        def python() -> Iterator[tuple[int, Iterable[Candidate]]]:
            functions = [] if given else list(python_programs(self.cell, call))
            yield lowest, [x for each in functions for x in starts.whole(each)]
            yield 0, [x for each in graphs for x in starts.whole(each)]
            yield 0, [x for each in functions[-1:] for x in starts.whole(each)]

        parts = [x for each in graphs for x in starts.parts_of(each, self.finding)]
        if found := self._first(parts, 0):
            self._history.append(found)
            self._level = self._level_for(found.program, 0)
            return True
        for level, candidates in python():
            if found := self._first(list(candidates), level):
                self._history.append(found)
                self._level = level
                return True
        return False

    def _fewer_ops(self) -> None:
        self._simplify(simplifying.fewer_results, simplifying.only_the_end)
        length = len(self._best.statements)
        while length > 1:
            length = math.ceil(min(length, len(self._best.statements)) / 2)
            self._simplify(functools.partial(simplifying.fewer_statements, length), goes_on=True)
        self._simplify(simplifying.fewer_results, simplifying.fewer_steps, goes_on=True)

    def _simplify(self, *simplifiers: Simplifier, goes_on: bool = False) -> None:
        """With `goes_on`, the candidates before one that was accepted are not tried again."""
        for simplifier in simplifiers:
            # A failure seldom turns into one of an earlier stage, so that is looked for only once.
            size, tried = len(self._history), set(self._tried)
            self._exhaust(simplifier, goes_on, is_guarded=False)
            if self._history[size:] and self._fails_with_less(self._best):
                self._history[size:], self._tried = [], tried
                self._exhaust(simplifier, goes_on, is_guarded=True)

    def _exhaust(self, simplifier: Simplifier, goes_on: bool, is_guarded: bool) -> None:
        start = 0
        while not self._is_late():
            self._tried.add((self._best.key, self._level))
            candidates = list(simplifier(self._best))[start:]
            if not (found := self._first(candidates, self._level, is_guarded)):
                return
            self._history.append(found)
            start += found.place if goes_on else 0

    def _fails_with_less(self, program: Program) -> bool:
        """This is asked even when the time is up, or the last steps would go unchecked."""
        if self._level + 1 == len(self._rungs):
            return False
        return bool(self._run(program, self._level + 1, is_brief=True))

    def _fewer_repeats(self) -> None:
        too_few = 0
        while (repeats := (too_few + self._best.repeats) // 2) > too_few and not self._is_late():
            if found := self._fails(replace(self._best, repeats=repeats), self._level):
                self._history.append(found)
            else:
                too_few = repeats

    def _is_late(self) -> bool:
        self._is_cut_short |= time.time() > self._start + self._share * self.seconds
        return self._is_cut_short

    def _finished(self, has_tried_data: bool) -> Shrunk:
        """Returns the last program that may be shown, and that the whole runner gets wrong."""
        last = self._history[-1]
        clean = [x for x in reversed(self._history) if not x.program.private_values]
        shown = [x for x in ([last] if has_tried_data else []) + clean if x.is_writable]
        for each in list({id(x): x for x in shown}.values())[:3]:
            found = self._run(tidied(each.program), 0) or self._run(each.program, 0)
            if found:
                return Shrunk(found, self._is_cut_short)
        return Shrunk(None, self._is_cut_short)

    def _fails(self, program: Program, level: int) -> Failing | None:
        return self._first([lambda: program], level)

    def _first(
        self, candidates: Sequence[Candidate], level: int, is_guarded: bool = False
    ) -> Failing | None:
        """Returns the first candidate that fails in the same way."""
        if not candidates or self._is_late():
            return None
        tasks = (functools.partial(self._try, each, level, is_guarded) for each in candidates)
        trials = [Trial(each, cell_death) for each in tasks]
        for index, outcome in enumerate(run_trials(trials, timeout=int(self.seconds) + _GRACE)):
            if outcome.reason == _LATE:
                self._is_cut_short = True
                return None
            key, result = outcome.value or ("", result_of(self.cell, outcome))
            self._tried.add((key, level))
            found = self._same_in(result)
            if found and (found.code != DIED or self._runs_in_eager(candidates[index])):
                return Failing(candidates[index](), found, result, index)
        return None

    def _runs_in_eager(self, candidate: Candidate) -> bool:
        """A kernel may also die of made-up inputs, with no compiler."""

        def task() -> Outcome[bool]:
            return Outcome(value=not _harms_memory(candidate().cell))

        return bool(run_trial(Trial(task)).value)

    def _level_for(self, program: Program, level: int) -> int:
        """Repeats are for a pass, so they need no kernels."""
        return level or int(program.repeats > 1 and any(x.replays for x in self._rungs[1:2]))

    def _same_in(self, result: CellResult) -> Finding | None:
        found = (each for each in result.miscompiles if each.code != STRETCH)
        return next((each for each in found if is_same_failure(self.finding, each)), None)

    def _try(
        self, candidate: Candidate, level: int, is_guarded: bool
    ) -> Outcome[tuple[str, CellResult]]:
        if self._is_late():
            return Outcome.refused(_LATE)
        program = candidate()
        if ((key := program.key), level) in self._tried:
            return Outcome(value=(key, CellResult()))
        self._tried.add((key, level))
        rung, *below = self._rungs[self._level_for(program, level) :]
        cell = program.cell.in_brief(self.finding)
        result = rung.run(cell)
        wrong = result.miscompiles
        is_rejected = self._same_in(result) and (
            _harms_memory(cell) or (is_guarded and below and self._same_in(below[0].run(cell)))
        )
        return Outcome(wrong, value=(key, CellResult() if is_rejected else result))

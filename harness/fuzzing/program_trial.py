"""Runs a generated program in one mode, in another process, and says how it goes wrong."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from harness._torch.compiler.passes import replaying
from harness.checks.restarting import run_with_restart
from harness.checks.side_effects import EFFECT
from harness.checks.verdict import CellResult
from harness.diagnose.symptoms import symptom_of
from harness.engine.cell import Cell
from harness.engine.crashes import cell_death
from harness.execute.choosing import safest_executor
from harness.execute.trials import Trial, run_trials
from harness.fuzzing.fuzz_target import FuzzTarget, fuzz
from harness.fuzzing.syntax import Expr, Input, OpCall, Program
from harness.fuzzing.vocabulary import COMPUTED
from harness.model.modes import Mode
from harness.model.outcome import Outcome, Status
from harness.results.fuzz_record import Symptom
from harness.runners.confirm import NO_GRAPH, SHAPES
from harness.runners.torch_compile import INDUCTOR

_TIMEOUT = 120  # Seconds.
_TOO_LATE = "the series has been ended"
# Wherever anything can be tested, this can.
_PLAIN = Program(
    (Input("x0", (4,)),),
    (OpCall("(Tensor(a!) a) -> ()", (Expr("x0"),)),),
    (Expr("x0", (COMPUTED[0],)),),
)


class UntestableError(Exception):
    """No program can be judged on this machine, or with these options."""


@dataclass(frozen=True)
class ProgramTrial:
    target: FuzzTarget
    program: Program
    mode: Mode
    # Whether to stop after Inductor's passes and run the graph op by op, which builds no kernel.
    is_cheap: bool = False

    @property
    def cell(self) -> Cell:
        return self.target.spec(self.program).cells(self.program.function, "program")[self.mode]

    def cheapened(self) -> ProgramTrial:
        return replace(self, is_cheap=self.cell.runner == INDUCTOR)

    def run_here(self) -> CellResult:
        with replaying(None) if self.is_cheap else nullcontext():
            result = run_with_restart(self.cell)
        # Shrinking can leave an op that writes and returns nothing. It has no effect to lose.
        found = [each for each in result.findings if each.code != EFFECT]
        return result.judged(self.mode, found, [])

    def outcome_here(self) -> Outcome[bool]:
        """Returns its miscompiles, with whether it went through code generation.

        It is refused if the mode took no effect on this program, and not checked if on none.
        """
        result = self.run_here()
        untested = [each for each in result.findings if not each.is_verdict]
        for each in untested:
            if each.code not in (NO_GRAPH, SHAPES) or self.program == _PLAIN:
                program = f"\n{self.program!r}" if each.at_fault == "case" else ""
                return Outcome.not_checked(f"{each}{program}")
        if untested and (plain := replace(self, program=_PLAIN).outcome_here()).ending:
            return plain
        if not result.miscompiles and (untested or result.skipped):
            return Outcome.refused(result.skipped or untested[0].headline)
        generated_code = "post_grad" in result.logged_stages and not self.is_cheap
        return Outcome(result.miscompiles, value=generated_code)

    def symptoms(self) -> list[Symptom]:
        return symptoms_in(next(run_programs([self])))


def symptoms_in(outcome: Outcome[Any]) -> list[Symptom]:
    return list(dict.fromkeys(map(symptom_of, outcome.findings)))


def run_programs(
    programs: Sequence[ProgramTrial], starting: Callable[[int], bool] | None = None
) -> Iterator[Outcome[bool]]:
    """Yields each program's outcome. Raises UntestableError.

    `starting` is told of each one's index, and ends the series by returning False.
    """

    def task(index: int) -> Outcome[bool]:
        if starting and not starting(index):
            return Outcome.refused(_TOO_LATE)
        return programs[index].outcome_here()

    if starting and not safest_executor().copies_process:  # So it must be told from here.
        for index in itertools.takewhile(starting, range(len(programs))):
            yield from run_programs([programs[index]])
        return
    trials = [Trial(functools.partial(task, index), cell_death) for index in range(len(programs))]
    for outcome in run_trials(trials, timeout=_TIMEOUT):
        if outcome.status is Status.NOT_CHECKED:
            raise UntestableError(outcome.reason)
        if outcome.reason == _TOO_LATE:
            return
        yield outcome


def compile_a_program() -> None:
    """Compiles a plain program, as a task for the executor's warm-up."""
    for mode in INDUCTOR.modes[1::5]:
        ProgramTrial(fuzz(), _PLAIN, mode).run_here()

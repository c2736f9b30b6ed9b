"""Runs a generated program in one mode, in another process, and says how it goes wrong."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from harness._torch.compiler.passes import replaying
from harness.checks.cell_run import run_cell
from harness.checks.restarting import run_and_restart
from harness.checks.side_effects import EFFECT
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell
from harness.engine.crashes import death
from harness.execute import safest_executor
from harness.execute.executor import Died, Unsent
from harness.fuzzing.board import Symptom
from harness.fuzzing.fuzz_target import FuzzTarget, fuzz
from harness.fuzzing.syntax import Expr, Input, OpCall, Program
from harness.fuzzing.vocabulary import COMPUTED
from harness.model.findings import Finding
from harness.model.modes import Mode
from harness.runners.confirm import NO_GRAPH, SHAPES
from harness.runners.torch_compile import INDUCTOR

_TIMEOUT = 120  # Seconds.
_FAMILIES = {"output": "wrong values", "mutation": "wrong values"}
# Wherever anything can be tested, this can.
_PLAIN = Program(
    (Input("x0", (4,)),),
    (OpCall("(Tensor(a!) a) -> ()", (Expr("x0"),)),),
    (Expr("x0", (COMPUTED[0],)),),
)


class UntestableError(Exception):
    """No program can be judged on this machine, or with these options."""


@dataclass(frozen=True)
class Outcome:
    symptoms: list[Symptom]  # Empty if the program is compiled correctly.
    is_judged: bool = True  # False if its mode did not take effect on this program.
    generated_code: bool = False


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
            cell = self.cell
            result = run_and_restart(cell, ()) if cell.runner.restarts else run_cell(cell)
        # Shrinking can leave an op that writes and returns nothing. It has no effect to lose.
        found = [each for each in result.findings if each.code != EFFECT]
        return result.judged(self.mode, found, [])

    def outcome_here(self) -> Outcome:
        result = self.run_here()
        untested = [each for each in result.findings if not each.is_verdict]
        for each in untested:
            if each.code not in (NO_GRAPH, SHAPES) or self.program == _PLAIN:
                program = f"\n{self.program!r}" if each.at_fault == "case" else ""
                raise UntestableError(f"{each}{program}")
        if untested:  # It may be this program's doing. If not, the next line raises.
            replace(self, program=_PLAIN).outcome_here()
        symptoms = list(dict.fromkeys(map(symptom_of, result.miscompiles)))
        generated_code = "post_grad" in result.logged_stages and not self.is_cheap
        return Outcome(symptoms, not (untested or result.skipped), generated_code)

    def symptoms(self) -> list[Symptom]:
        return run_all([self])[0].symptoms


def symptom_of(finding: Finding) -> Symptom:
    if finding.kind != "crash":
        return Symptom(_FAMILIES.get(finding.kind, f"wrong {finding.kind}"))
    words = re.sub(r"\S*[\d=]\S*|[(\[].*", " ", finding.observed).split()
    return Symptom("crash", " ".join(words)[:80])


def outcome_or_death(trial: ProgramTrial, answer: Outcome | Died) -> Outcome:
    if isinstance(answer, Unsent):
        raise UntestableError(answer.how)
    if not isinstance(answer, Died):
        return answer
    return Outcome([symptom_of(death(answer))])


def run_all(
    trials: list[ProgramTrial], starting: Callable[[int], bool] | None = None
) -> list[Outcome]:
    """Runs the trials, up to the first that goes wrong, which may have harmed its process.

    `starting` is told of each trial's index, and can end the series by returning False.
    """

    def series() -> list[Outcome] | UntestableError:
        found: list[Outcome] = []
        for index, trial in enumerate(trials):
            if (found and found[-1].symptoms) or (starting and not starting(index)):
                break
            try:
                found.append(trial.outcome_here())
            except UntestableError as error:
                return error
        return found

    if starting and not safest_executor().copies_process:  # So it must be told from here.
        starting(0)
        return run_all(trials[:1])
    answer = safest_executor().run(series, _TIMEOUT)
    if isinstance(answer, UntestableError):
        raise answer
    if not isinstance(answer, Died):
        return answer
    if len(trials) == 1:
        return [outcome_or_death(trials[0], answer)]
    return run_all(trials[:1], starting)  # The caller comes back for the rest.


def compile_a_program() -> None:
    """A task for the executor's warm-up."""
    for mode in INDUCTOR.modes[1::5]:
        ProgramTrial(fuzz(), _PLAIN, mode).run_here()

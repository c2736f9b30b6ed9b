"""Runs a generated program in one mode, apart from this process, and says how it goes wrong."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from harness._torch.compiler.passes import replaying
from harness.api.check import death
from harness.checks.judging import run_cell
from harness.checks.verdict import CellResult, Finding
from harness.engine.executor import Died, apart, can_fork
from harness.fuzzing.syntax import Expr, Input, OpCall, Program
from harness.fuzzing.target import FuzzTarget, fuzz
from harness.fuzzing.vocabulary import COMPUTED
from harness.model.modes import EAGER, Mode, matrix
from harness.model.report import WRONG_KINDS

_PATIENCE = 120  # Seconds.
_FAMILIES = {"output": "wrong values", "mutation": "wrong values"}


class UntestableError(Exception):
    """No program can be judged on this machine, or with these options."""


@dataclass(frozen=True)
class Trial:
    target: FuzzTarget
    program: Program
    mode: Mode
    # Whether to stop after Inductor's passes and run the graph op by op, which builds no kernel.
    is_cheap: bool = False

    def run_here(self) -> CellResult:
        with replaying(None) if self.is_cheap else nullcontext():
            spec = self.target.spec(self.program)
            return run_cell(self.program.function, "program", spec, self.mode)

    def symptoms_here(self) -> list[str]:
        result = self.run_here()
        for failure in result.failures:
            if not failure.is_verdict or "did not take effect: the graph calls" in failure.message:
                program = f"\n{self.program!r}" if failure.mode == EAGER else ""
                raise UntestableError(failure.message + program)
        return list(dict.fromkeys(map(symptom, wrong_findings(result))))

    def symptoms(self) -> list[str]:
        """Empty if the program is compiled correctly."""
        return run_all([self])[0]

    def died(self, how: Died) -> Finding:
        return death(how, self.target.spec(self.program), self.mode)


def wrong_findings(result: CellResult) -> list[Finding]:
    found = [each for each in result.unexcused if each.is_verdict and each.kind in WRONG_KINDS]
    return sorted(found, key=lambda each: WRONG_KINDS.index(each.kind))


def symptom(finding: Finding) -> str:
    """Equal for failures that may have one cause."""
    if finding.kind != "crash":
        return _FAMILIES.get(finding.kind, f"wrong {finding.kind}")
    said = finding.text.partition("\n")[0].split(": ", 1)[-1]
    return "crash: " + " ".join(re.sub(r"\S*[\d=]\S*|[(\[].*", " ", said).split())[:80]


def run_all(
    trials: Sequence[Trial], starting: Callable[[int], bool] | None = None
) -> list[list[str]]:
    """The symptoms of each, up to the first that goes wrong, which may have harmed its process.

    `starting` is told of each trial's index, and can end the series by returning False.
    """

    def series() -> list[list[str]] | UntestableError:
        found: list[list[str]] = []
        for index, trial in enumerate(trials):
            if any(found) or (starting and not starting(index)):
                break
            try:
                found.append(trial.symptoms_here())
            except UntestableError as error:
                return error
        return found

    answer = apart(series, _PATIENCE)
    if isinstance(answer, UntestableError):
        raise answer
    if not isinstance(answer, Died):
        return answer
    if len(trials) == 1:
        return [[symptom(trials[0].died(answer))]]
    return run_all(trials[:1], starting)  # The caller comes back for the rest.


@functools.cache
def warm_up() -> None:
    """What the compiler sets up on first use, each copy of this process would set up again."""

    call = OpCall("(Tensor(a!) a) -> ()", (Expr("x0"),))
    program = Program((Input("x0", (4,)),), (call,), (Expr("x0", (COMPUTED[0],)),))
    for mode in matrix(["inductor"])[1::5] if can_fork() else []:
        Trial(fuzz(), program, mode).run_here()

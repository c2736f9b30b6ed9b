"""The compiled half of an audit: one program in its modes, and whose fault a failure is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.api.check import death
from harness.api.options import Spec
from harness.auditing.programs import Use
from harness.auditing.stand_in import stand_in_for
from harness.checks.contracts.calls import FrozenCall
from harness.checks.judging import run_cell
from harness.checks.verdict import CellResult
from harness.diagnose import blame as stages
from harness.diagnose.explaining import Explainer
from harness.engine.executor import Died, apart
from harness.engine.target import Target
from harness.model.modes import EAGER, Mode
from harness.model.report import NO_COMPILER, WRONG_KINDS, Blame, Failure, finding


@dataclass
class Verdicts:
    ops_faults: list[Failure] = field(default_factory=list)
    torchs_faults: list[Failure] = field(default_factory=list)
    refusal: str = ""  # Why eager does not run the program.


@dataclass
class ProgramRun:
    program: Use
    call: FrozenCall  # As the user gave it.
    spec: Spec
    compares_values: bool
    reproducer_folder: Callable[[], Path] | None

    def run(self) -> Verdicts:
        together = apart(lambda: self._in_modes(self.spec.modes))
        if not isinstance(together, Died):
            return together
        verdicts = Verdicts()
        for mode in self.spec.modes:
            alone = apart(functools.partial(self._in_modes, [mode]))
            if isinstance(alone, Died):
                result = CellResult()
                result.judge(mode, [death(alone, self.spec, mode)], [])
                self._attribute(mode, result, verdicts)
            else:
                verdicts.ops_faults += alone.ops_faults
                verdicts.torchs_faults += alone.torchs_faults
        return verdicts

    @functools.cached_property
    def _function(self) -> Target:
        return self.program.function(self.call.op)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._function, self.program.name, self.spec, self.reproducer_folder)

    def _in_modes(self, modes: list[Mode]) -> Verdicts:
        verdicts = Verdicts()
        for mode in modes:
            result = run_cell(self._function, self.program.name, self.spec, mode)
            if result.skipped:
                return Verdicts(refusal=result.skipped)
            if at_fault := [each for each in result.failures if each.mode == EAGER]:
                return Verdicts(refusal=at_fault[0].message.partition("\n")[0].split(": ", 1)[-1])
            # An op that always takes v2 fails v1's expectation, but its values were still compared.
            kinds = {*WRONG_KINDS} - (set() if self.compares_values else {"output", "mutation"})
            result.failures = [each for each in result.failures if each.kind in kinds]
            if not all(each.is_verdict for each in result.unexcused if each.kind in kinds):
                verdicts.ops_faults += result.failures  # Nothing was tested, which is no pass.
            elif result.failures:
                self._attribute(mode, result, verdicts)
        return verdicts

    def _attribute(self, mode: Mode, result: CellResult, verdicts: Verdicts) -> None:
        if apart(lambda: self._stand_in_fails(mode)) is False:
            text = finding(
                f"The fault is in {self.call.name}: a sound op with its schema passes here",
                ["Look at how its fake kernel treats symbolic sizes, and at state that it keeps."],
            )
            last = result.failures.pop()
            result.failures.append(replace(last, message=f"{last.message}\n{text}"))
            failures = [replace(each, blame=Blame(stages.OP)) for each in result.failures]
            verdicts.ops_faults += map(self._in_context, failures)
            return
        if self.spec.blame:
            self._explainer.explain(mode, result, op_is_broken=False)
        verdicts.torchs_faults += map(self._in_context, result.failures)

    def _stand_in_fails(self, mode: Mode) -> bool:
        function = self.program.function(stand_in_for(self.call))
        result = run_cell(function, self.program.name, self.spec, mode)
        return any(each.kind in WRONG_KINDS for each in result.unexcused if each.is_verdict)

    def _in_context(self, failure: Failure) -> Failure:
        if failure.message == NO_COMPILER:
            return failure
        lines = [*self.program.source.splitlines(), f"on {self.program.calls[0]}"]
        heading = finding(f"{self.call.name}, {self.program.title}:", lines)
        return replace(failure, message=f"{heading}\n{failure.message}")

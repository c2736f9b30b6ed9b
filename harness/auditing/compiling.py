"""The compiled half of an audit: one use in its modes, and whose fault a failure is."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.auditing.stand_in import stand_in_for
from harness.auditing.uses import Use
from harness.checks.contracts.calls import FrozenCall
from harness.checks.judging import result_or_death, run_cell
from harness.checks.verdict import CellResult
from harness.diagnose.blame import OP
from harness.diagnose.explaining import explain
from harness.engine.cell import Cell, Spec
from harness.engine.executor import Died, safest_executor
from harness.model.findings import WRONG_KINDS, Blame, Failure, paragraph


@dataclass
class Verdicts:
    ops_faults: list[Failure] = field(default_factory=list)
    torchs_faults: list[Failure] = field(default_factory=list)
    refusal: str = ""  # Why eager does not run the use.


@dataclass
class UseRun:
    use: Use
    call: FrozenCall  # As the user gave it.
    spec: Spec
    compares_values: bool
    reproducer_folder: Callable[[], Path] | None

    def run(self) -> Verdicts:
        cells = list(self.spec.cells(self.use.function(self.call.op), self.use.name).values())
        answers = safest_executor().map(lambda cell: self._judge(cell, run_cell(cell)), cells)
        verdicts = Verdicts()
        for cell, answer in zip(cells, answers, strict=True):
            if isinstance(answer, Died):
                answer = self._judge(cell, result_or_death(cell, answer))
            if answer.refusal:
                return answer
            verdicts.ops_faults += answer.ops_faults
            verdicts.torchs_faults += answer.torchs_faults
        return verdicts

    def _judge(self, cell: Cell, result: CellResult) -> Verdicts:
        if result.skipped:
            return Verdicts(refusal=result.skipped)
        for each in result.findings:
            if each.at_fault in ("case", "op"):
                return Verdicts(refusal=each.observed or each.headline)
        # An op that always takes v2 fails v1's expectation, but its values were still compared.
        kinds = {*WRONG_KINDS} - (set() if self.compares_values else {"output", "mutation"})
        result.failures = [each for each in result.failures if each.kind in kinds]
        if not (result.failures and all(each.is_verdict for each in result.findings)):
            return Verdicts(result.failures)  # If nothing was tested, that is no pass.
        if safest_executor().run(lambda: self._stand_in_passes(cell)) is True:
            text = paragraph(
                f"The fault is in {self.call.name}: a sound op with its schema passes here",
                ["Look at how its fake kernel treats symbolic sizes, and at state that it keeps."],
            )
            failures = [*result.failures[:-1], result.failures[-1].followed_by(text)]
            return Verdicts([self._in_context(replace(each, blame=Blame(OP))) for each in failures])
        if self.spec.blame:
            explain(cell, result, self.reproducer_folder)
        return Verdicts(torchs_faults=list(map(self._in_context, result.failures)))

    def _stand_in_passes(self, cell: Cell) -> bool:
        function = self.use.function(stand_in_for(self.call))
        return not run_cell(replace(cell, target=function)).miscompiles

    def _in_context(self, failure: Failure) -> Failure:
        use = f"{self.call.name}, {self.use.title}"
        heading = paragraph(f"{use}:", [*self.use.source.splitlines(), f"on {self.use.calls[0]}"])
        return replace(failure, message=f"{heading}\n{failure.message}", use=use)

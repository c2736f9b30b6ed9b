"""The compiled half of an audit: one use in its modes, and whose fault a failure is."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness._torch.isolation import isolated
from harness.auditing.stand_in import stand_in_for
from harness.auditing.uses import PLAIN, Use
from harness.checks.contracts.calls import FrozenCall
from harness.checks.contracts.of_case import Contracts, check_memory
from harness.checks.judging import result_or_death, run_cell
from harness.checks.restarting import run_and_restart
from harness.checks.verdict import CellResult
from harness.diagnose.explaining import explain
from harness.diagnose.habits import OP
from harness.engine.cell import Cell, Shared, Spec
from harness.engine.executors import safest_executor
from harness.engine.executors.executor import Died
from harness.model.findings import WRONG_KINDS, Blame, Failure, paragraph
from harness.model.unchecked import Unchecked, add_unchecked


@dataclass
class Verdicts:
    ops_faults: list[Failure] = field(default_factory=list)
    torchs_faults: list[Failure] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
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
        # A restart has a second process of its own, which a fork could not keep.
        cells.sort(key=lambda cell: cell.runner.restarts)
        forked = [cell for cell in cells if not cell.runner.restarts]
        answers = [*safest_executor().map(lambda cell: self._judge(cell, run_cell(cell)), forked)]
        answers += [self._judge(cell, run_and_restart(cell, ())) for cell in cells[len(forked) :]]
        verdicts = Verdicts()
        memory = Contracts()
        if self.use.title == PLAIN and cells:
            checked = safest_executor().run(lambda: self._check_memory(cells[0]))
            memory = memory if isinstance(checked, Died) else checked
        verdicts.ops_faults += [Failure.of([each]) for each in memory.breaches]
        for cell, answer in zip(cells, answers, strict=True):
            if isinstance(answer, Died):
                answer = self._judge(cell, result_or_death(cell, answer))
            if answer.refusal:
                listed = [replace(each, modes=(str(cell.mode),)) for each in answer.unchecked]
                return replace(answer, unchecked=listed)
            add_unchecked(verdicts.unchecked, answer.unchecked + memory.unchecked, str(cell.mode))
            verdicts.ops_faults += answer.ops_faults
            verdicts.torchs_faults += answer.torchs_faults
        return verdicts

    def _check_memory(self, cell: Cell) -> Contracts:
        with isolated():
            return check_memory(cell.longest(inference=False))

    def _judge(self, cell: Cell, result: CellResult) -> Verdicts:
        # The other uses are the audit's own idea, and would only say the same under other names.
        unchecked = result.unchecked if self.use.title == PLAIN else []
        return replace(self._verdicts(cell, result), unchecked=list(dict.fromkeys(unchecked)))

    def _verdicts(self, cell: Cell, result: CellResult) -> Verdicts:
        if result.skipped:
            return Verdicts(refusal=result.skipped)
        for each in result.findings:
            if each.at_fault in ("case", "op"):
                return Verdicts(refusal=each.observed or each.headline)
        kinds = {*WRONG_KINDS} - (set() if self.compares_values else {"output", "mutation"})
        result.failures = [each for each in result.failures if each.kind in kinds]
        if not (result.failures and all(each.is_verdict for each in result.findings)):
            return Verdicts(result.failures)  # If nothing was tested, that is no pass.
        if any(each.op for each in result.findings):  # An effect that it does not declare.
            return Verdicts(
                [self._in_context(replace(x, blame=Blame(OP))) for x in result.failures]
            )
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
        # Its results are a hash of its arguments, so any nudge would pass for noise.
        spec = replace(cell.spec, tolerance=replace(cell.spec.tolerance, is_fixed=True))
        return not run_cell(replace(cell, target=function, spec=spec, shared=Shared())).miscompiles

    def _in_context(self, failure: Failure) -> Failure:
        use = f"{self.call.name}, {self.use.title}"
        heading = paragraph(f"{use}:", [*self.use.source.splitlines(), f"on {self.use.calls[0]}"])
        return replace(failure, message=f"{heading}\n{failure.message}", use=use)

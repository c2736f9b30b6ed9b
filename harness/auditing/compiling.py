"""The compiled half of an audit: one use in its modes, and whose fault a failure is."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness._torch.isolation import isolated
from harness.auditing.programs import PLAIN, WITH_BACKWARD, AuditProgram
from harness.auditing.stand_in import stand_in_for
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.cell_run import result_or_death, run_cell
from harness.checks.contracts.of_case import check_memory
from harness.checks.contracts.rules import Contracts
from harness.checks.restarting import run_and_restart
from harness.checks.verdict import CellResult
from harness.diagnose.explaining import explain
from harness.diagnose.kernel_blame import OP
from harness.engine.cell import Cell, Shared, Spec
from harness.execute import safest_executor
from harness.execute.executor import Died
from harness.model.findings import WRONG_KINDS, Blame, Failure, paragraph
from harness.model.unchecked import Unchecked, add_unchecked
from harness.runners.confirm import NO_GRAPH
from harness.runners.torch_compile import AOT_EAGER


@dataclass
class Verdicts:
    ops_faults: list[Failure] = field(default_factory=list)
    torchs_faults: list[Failure] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    refusal: str = ""  # Why eager does not run the use.


@dataclass
class ProgramRun:
    use: AuditProgram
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

    @property
    def _is_as_given(self) -> bool:
        return self.use.title in (PLAIN, WITH_BACKWARD)

    @property
    def _is_function(self) -> bool:
        return isinstance(self.call.op, FunctionOp)

    def _check_memory(self, cell: Cell) -> Contracts:
        with isolated():
            return check_memory(cell.longest(inference=False))

    def _judge(self, cell: Cell, result: CellResult) -> Verdicts:
        # The other uses are the audit's own idea, and would only say the same under other names.
        unchecked = list(result.unchecked) if self._is_as_given else []
        if self._is_as_given and self._is_function and (breaks := result.graph_breaks):
            text = f"{self.call.name} is not compiled as one graph, so a part ran in eager:"
            unchecked.append(Unchecked("mode", f"{text} {next(iter(breaks.values()))}"))
        return replace(self._verdicts(cell, result), unchecked=list(dict.fromkeys(unchecked)))

    def _verdicts(self, cell: Cell, result: CellResult) -> Verdicts:
        if result.skipped:
            return Verdicts(refusal=result.skipped)
        for each in result.findings:
            if each.at_fault in ("case", "op"):
                return Verdicts(refusal=each.observed or each.headline)
            if each.code == NO_GRAPH and result.graph_breaks and self._is_function:
                return Verdicts(refusal="torch.compile traces none of it")
        kinds = {*WRONG_KINDS} - (
            set() if self.compares_values else {"output", "mutation", "gradient"}
        )
        result.failures = [each for each in result.failures if each.kind in kinds]
        if not (result.failures and all(each.is_verdict for each in result.findings)):
            return Verdicts(result.failures)  # If nothing was tested, that is no pass.
        if any(each.op for each in result.findings):  # An effect that it does not declare.
            return Verdicts(
                [self._in_context(replace(x, blame=Blame(OP))) for x in result.failures]
            )
        if text := self._why_its_own(cell):
            failures = [*result.failures[:-1], result.failures[-1].followed_by(text)]
            return Verdicts([self._in_context(replace(each, blame=Blame(OP))) for each in failures])
        if self.spec.blame:
            explain(cell, result, self.reproducer_folder)
        failures = list(map(self._in_context, result.failures))
        # A function is compiled as it is written, so nobody else can mend or avoid this.
        return (
            Verdicts(failures)
            if self._is_function and self._is_as_given
            else Verdicts([], failures)
        )

    def _why_its_own(self, cell: Cell) -> str:
        """Why a registered op is at fault for what goes wrong in the cell, if it is."""
        name, run = self.call.name, safest_executor().run
        if self._is_function:
            return ""
        if self.use.title != WITH_BACKWARD:
            return paragraph(
                f"The fault is in {name}: a sound op with its schema passes here",
                ["Look at how its fake kernel treats symbolic sizes, and at state that it keeps."],
            ) * (run(lambda: self._stand_in_passes(cell)) is True)
        simplest = replace(
            cell.under(AOT_EAGER), mode=cell.mode.spelled_out()._replace(runner=AOT_EAGER.name)
        )
        return paragraph(
            f"The fault is in {name}: its backward formula does not survive tracing",
            [
                "The compiler traces the formula, so it may read no data (NumPy, .item(), a raw "
                "kernel) and keep no state. Put such work in a custom op of its own."
            ],
        ) * (
            cell.runner == AOT_EAGER or run(lambda: not run_cell(simplest).miscompiles) is not True
        )

    def _stand_in_passes(self, cell: Cell) -> bool:
        function = self.use.function(stand_in_for(self.call))
        # Its results are a hash of its arguments, so any nudge would pass for noise.
        spec = replace(cell.spec, tolerance=replace(cell.spec.tolerance, is_fixed=True))
        return not run_cell(replace(cell, target=function, spec=spec, shared=Shared())).miscompiles

    def _in_context(self, failure: Failure) -> Failure:
        use = f"{self.call.name}, {self.use.title}"
        heading = paragraph(f"{use}:", [*self.use.source.splitlines(), f"on {self.use.calls[0]}"])
        return replace(failure, message=f"{heading}\n{failure.message}", use=use)

"""The compiled half of an audit: one program in its modes, and whose fault a failure is."""

import functools
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness._torch.isolation import isolated
from harness.auditing.programs import PLAIN, WITH_BACKWARD, AuditProgram
from harness.auditing.stand_in import stand_in_for
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.cell_run import result_of, run_cell
from harness.checks.contracts.of_case import check_memory
from harness.checks.restarting import run_with_restart
from harness.checks.verdict import CellResult
from harness.diagnose.blame import UNKNOWN
from harness.diagnose.explaining import explain, script_stem, worst_first
from harness.diagnose.kernel_blame import OP
from harness.diagnose.minimal import Minimal, can_shrink, small_form, write_minimal
from harness.engine.cell import Cell, Shared, Spec
from harness.engine.crashes import cell_death
from harness.execute.choosing import safest_executor
from harness.execute.executor import Executor
from harness.execute.trials import Trial, run_trial, run_trials
from harness.model.findings import WRONG_KINDS, Blame, Failure, paragraph
from harness.model.modes import Mode
from harness.model.outcome import Outcome
from harness.model.unchecked import Unchecked
from harness.runners.confirm import NO_GRAPH
from harness.runners.runner import Suspect
from harness.runners.torch_compile import AOT_EAGER

_SOUND_OP_PASSES = "Look at how its fake kernel treats symbolic sizes, and at state that it keeps."
_FORMULA_IS_TRACED = (
    "The compiler traces the formula, so it may read no data (NumPy, .item(), a raw kernel) and "
    "keep no state. Put such work in a custom op of its own."
)


@dataclass
class Verdicts:
    ops_faults: list[Failure] = field(default_factory=list)  # And all else that fails the audit.
    torchs_faults: list[Failure] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    refusals: dict[Mode, str] = field(default_factory=dict)  # Why a mode says nothing.


@dataclass
class ProgramRun:
    program: AuditProgram
    call: FrozenCall  # As the user gave it.
    spec: Spec
    compares_values: bool
    reproducer_folder: Callable[[], Path]
    is_strict: bool  # Otherwise only what fails the audit gets a script.

    def run(self) -> Iterator[Verdicts]:
        """Yields what each mode shows, as soon as that is known."""
        function = self.program.function(self.call.op)
        cells = list(self.spec.cells(function, self.program.name).values())
        memory = Outcome()
        if self.program.title == PLAIN and cells:
            memory = run_trial(Trial(functools.partial(_check_memory, cells[0])))
            if memory.reason:
                text = f"No uninitialised memory was looked for: {memory.reason}"
                memory.unchecked.append(Unchecked("uninitialised", text))
            yield Verdicts([Failure.of([each]) for each in memory.findings])
        # A restart has a second process of its own, which a fork could not keep.
        for restarts, executor in ((False, safest_executor()), (True, Executor())):
            chosen = [cell for cell in cells if cell.runner.restarts == restarts]
            trials = [Trial(functools.partial(self._try, cell), cell_death) for cell in chosen]
            for cell, outcome in zip(chosen, run_trials(trials, executor), strict=True):
                verdicts = outcome.value or self._judge(cell, result_of(cell, outcome))
                listed = dict.fromkeys(verdicts.unchecked + memory.unchecked)
                yield replace(
                    verdicts, unchecked=[replace(x, modes=(str(cell.mode),)) for x in listed]
                )

    @property
    def _is_as_given(self) -> bool:
        return self.program.title in (PLAIN, WITH_BACKWARD)

    @property
    def _is_function(self) -> bool:
        return isinstance(self.call.op, FunctionOp)

    def _try(self, cell: Cell) -> Outcome[Verdicts]:
        result = run_with_restart(cell)
        return Outcome(result.miscompiles, value=self._judge(cell, result))

    def _judge(self, cell: Cell, result: CellResult) -> Verdicts:
        # The other programs are the audit's own idea, and would say the same under other names.
        unchecked = list(result.unchecked) if self._is_as_given else []
        if self._is_as_given and self._is_function and (breaks := result.graph_breaks):
            text = f"{self.call.name} is not compiled as one graph, so a part ran in eager:"
            unchecked.append(Unchecked("mode", f"{text} {next(iter(breaks.values()))}"))
        if refusal := self._refusal(result):
            return Verdicts(unchecked=unchecked, refusals={cell.mode: refusal})
        return replace(self._verdicts(cell, result), unchecked=unchecked)

    def _refusal(self, result: CellResult) -> str:
        for each in result.findings:
            if each.at_fault in ("case", "op"):
                return each.observed or each.headline
            if each.code == NO_GRAPH and result.graph_breaks and self._is_function:
                return "torch.compile traces none of it"
        return result.skipped

    def _verdicts(self, cell: Cell, result: CellResult) -> Verdicts:
        kinds = set(WRONG_KINDS)
        if not self.compares_values:
            kinds -= {"output", "mutation", "gradient"}
        result.failures = [each for each in result.failures if each.kind in kinds]
        if not (result.failures and all(each.is_verdict for each in result.findings)):
            return Verdicts(result.failures)  # If nothing was tested, that is no pass.
        if any(each.op for each in result.findings):  # An effect that it does not declare.
            return self._failing(result, "", Blame(OP))
        if not self._is_function and (own := self._unless_torchs(cell, result)):
            return own
        is_own = self._is_function and self._is_as_given
        if self.spec.blame:
            explain(cell, result, self.reproducer_folder if is_own or self.is_strict else None)
        ours = [each for each in result.failures if each.is_internal]
        failures = [self._in_context(each) for each in result.failures if not each.is_internal]
        # A function is compiled as it is written, so nobody else can mend or avoid this.
        if is_own:
            return Verdicts(failures + ours)
        return Verdicts(ours, failures)

    def _unless_torchs(self, cell: Cell, result: CellResult) -> Verdicts | None:
        """Returns the failures as those of a registered op, unless a second run clears it."""
        name = self.call.name
        if self.program.title != WITH_BACKWARD:
            witness, is_ops_if_wrong = "a sound op with its schema", False
            text = paragraph(f"The fault is in {name}: {witness} passes here", [_SOUND_OP_PASSES])
            second = run_trial(Trial(lambda: _is_wrong(self._with_stand_in(cell))))
        else:
            witness, is_ops_if_wrong = f"a run in {AOT_EAGER.name}", True
            headline = f"The fault is in {name}: its backward formula does not survive tracing"
            text = paragraph(headline, [_FORMULA_IS_TRACED])
            mode = cell.mode.spelled_out()._replace(runner=AOT_EAGER.name)
            simplest = replace(cell.under(AOT_EAGER), mode=mode)
            second = Outcome(value=True)
            if cell.runner != AOT_EAGER:
                second = run_trial(Trial(lambda: _is_wrong(simplest)))
        if second.reason:
            text = (
                f"It may be {name}'s fault or torch's: {witness} gave no verdict ({second.reason})."
            )
            return self._failing(result, text, Blame(UNKNOWN))
        if second.value != is_ops_if_wrong:
            return None
        script = Minimal()
        if self.spec.blame and can_shrink(cell):
            script = cell.once(Minimal, lambda: self._minimal(cell, result))
        text = "\n".join(filter(None, [text, textwrap.indent(script.remark, "  ")]))
        return self._failing(result, text, Blame(OP, minimal=script.path or None))

    def _minimal(self, cell: Cell, result: CellResult) -> Minimal:
        suspect = Suspect(OP, f"your op {self.call.name}", [], is_torchs=False)
        small = small_form(cell, result, worst_first(result.miscompiles)[0], known=suspect)
        return write_minimal(small, script_stem(cell, self.reproducer_folder()), [])

    def _with_stand_in(self, cell: Cell) -> Cell:
        function = self.program.function(stand_in_for(self.call))
        # Its results are a hash of its arguments, so any nudge would pass for noise.
        spec = replace(cell.spec, tolerance=replace(cell.spec.tolerance, is_fixed=True))
        return replace(cell, target=function, spec=spec, shared=Shared())

    def _failing(self, result: CellResult, text: str, blame: Blame) -> Verdicts:
        *others, last = (replace(each, blame=blame) for each in result.failures)
        return Verdicts(
            [*map(self._in_context, [*others, last.followed_by(text) if text else last])]
        )

    def _in_context(self, failure: Failure) -> Failure:
        program = self.program
        use = f"{self.call.name}, {program.title}"
        heading = paragraph(f"{use}:", [*program.source.splitlines(), f"on {program.calls[0]}"])
        return replace(failure, message=f"{heading}\n{failure.message}", use=use)


def _check_memory(cell: Cell) -> Outcome:
    with isolated():
        return check_memory(cell.longest(inference=False))


def _is_wrong(cell: Cell) -> Outcome[bool]:
    result = run_cell(cell)
    untested = (
        each.observed or each.headline for each in result.findings if each.at_fault == "case"
    )
    if reason := result.skipped or next(untested, ""):
        return Outcome.not_checked(reason)
    return Outcome(value=bool(result.miscompiles))

"""Examines each call that a case makes to a custom op in eager."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness._torch.isolation import isolated
from harness._torch.ops.interception import Args, Kwargs, intercepting
from harness._torch.ops.library import Op, coordinates, is_composite, is_opaque
from harness._torch.triton.interpreter import interpreting_triton
from harness.capture.op_calls import OpCalls
from harness.checks.contracts import rules
from harness.checks.contracts.examining import examine
from harness.checks.contracts.formulas import doubtful_formulas
from harness.checks.contracts.garbage import garbage_breaches
from harness.checks.contracts.rules import distinct
from harness.checks.reference import check_case_reference
from harness.engine.cell import Cell
from harness.engine.finding_state import StateFinder
from harness.engine.play import PlayError
from harness.engine.survey import survey
from harness.model.consensus import Consensus
from harness.model.errors import first_line
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_cell import EagerCell, shows_garbage
from harness.subjects.undefined import undefined_parts, with_undefined
from harness.system.heap import collecting_only_new_objects


class _UnsafeError(BaseException):
    """Ends the run before a kernel writes outside its arguments. No `except` of a case stops it."""


def check_contracts(cell: Cell) -> Outcome:
    """Checks the calls of the whole case, of which the cell is one."""
    longest = cell.longest(inference=False)
    with collecting_only_new_objects(), isolated(), interpreting_triton(cell.spec.device) as triton:
        found, is_differentiated = _examine_calls(longest)
        codes = set(cell.consensus.pooled(each.code for each in found.findings))
        if not (triton.unsound or codes & rules.CORRUPTING):
            found.add(check_memory(longest))
            if cell.consensus.any(is_differentiated):
                found.unchecked += doubtful_formulas(longest)
        if (reference := cell.spec.reference) and not (
            triton.unsound or codes & rules.OUT_OF_BOUNDS
        ):
            survey(longest)
            found.add(check_case_reference(longest, reference))
    if triton.unsound:  # Garbage values are no evidence of anything but where the kernel writes.
        doubtful = rules.FAKE_LIES, rules.GARBAGE, rules.REFERENCE
        found.findings = [each for each in found.findings if each.code not in doubtful]
    listed = cell.consensus.pooled(found.unchecked)
    return Outcome(cell.consensus.findings(distinct(found.findings)), listed)


def check_memory(cell: Cell) -> Outcome:
    """Looks for uninitialised memory in the results. Both sides may happen to get the same."""
    if survey(cell) or not shows_garbage(cell):
        return Outcome()
    try:
        # That search goes by one process's own bytes.
        breaches = [] if cell.consensus.is_shared else list(garbage_breaches(cell))
        listed = (
            []
            if breaches
            else [*undefined_parts(with_undefined(EagerCell.observed(cell, cell.play_eager())))]
        )
    except PlayError as stop:
        text = f"Eager raises if uninitialised memory holds other bytes: {first_line(stop.error)}"
        return Outcome([], [Unchecked("uninitialised", text)])
    return Outcome(breaches, listed)


def _examine_calls(cell: Cell) -> tuple[Outcome, bool]:
    """Checks each call's contract in one eager run, and tells whether that has a backward pass."""
    finder = StateFinder(cell.scenario.state, finds_side_effects=False)
    examiner, problem, is_differentiated = _Examiner(finder, cell.consensus), "", False

    @contextmanager
    def watching() -> Iterator[None]:
        with intercepting(is_opaque, examiner.around), finder.watching():
            yield

    try:
        seen = cell.play_eager(observer=finder, under=watching, notes_made=True)
        is_differentiated = any(each.backward for each in seen.calls)
    except PlayError as stop:
        problem = first_line(stop.error)
    except _UnsafeError:
        pass
    finder.finish()
    finder.undo_python_values(also_set_up=bool(problem))

    is_safe = not cell.consensus.any({each.code for each in examiner.findings} & rules.CORRUPTING)
    if problem and is_safe and not survey(cell):  # If the case itself raises, eager will say so.
        text = f"Contracts were checked only until the kernels' extra runs led to {problem}"
        examiner.unchecked.append(Unchecked("contract", text))
    return Outcome(examiner.findings, examiner.unchecked), is_differentiated


@dataclass
class _Examiner:
    finder: StateFinder
    consensus: Consensus
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    calls: OpCalls = field(default_factory=OpCalls)
    busy: bool = False

    def around(self, op: Op, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        if self.busy:  # What a kernel calls, the compiler does not see.
            return proceed()
        self.busy = True
        try:
            with self.finder.paused():
                self._examine(op, args, kwargs)
            self.busy = not is_composite(op)
            return proceed()
        finally:
            self.busy = False

    def _examine(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if coordinates(op) and self.consensus.is_shared:  # These are compared as they run.
            return
        if not (call := self.calls.freeze(op, args, kwargs)):
            self.unchecked.append(rules.not_examined(op.name(), self.calls.left_out[op.name()]))
            return
        try:
            found = examine(call, partial(self.finder.in_kernel, op))
        except UserCodeError as error:
            self.unchecked.append(rules.not_examined(op.name(), error))
            return
        self.findings += found
        if any(each.code in rules.OUT_OF_BOUNDS for each in found):
            raise _UnsafeError

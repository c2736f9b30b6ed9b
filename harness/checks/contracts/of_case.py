"""Examines each call that a case makes to a custom op in eager."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from harness._torch.isolation import isolated
from harness._torch.ops.interception import Args, Kwargs, intercepting
from harness._torch.ops.library import Op, is_composite, is_custom
from harness._torch.triton_interpreter import interpreting_triton
from harness.checks.contracts import rules
from harness.checks.contracts.calls import CannotFreezeError, FrozenCall
from harness.checks.contracts.examining import RefusedError, examine
from harness.checks.contracts.rules import distinct
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.system.heap import collecting_only_new_objects


@dataclass
class Contracts:
    breaches: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _UnsafeError(BaseException):
    """Ends the run before a kernel writes outside its arguments. No `except` of a case stops it."""


def check_contracts(cell: Cell) -> Contracts:
    """Checks the calls of the whole case, of which the cell is one."""
    # The mode that makes the most calls, outside inference mode if the case runs there.
    mode = max(cell.spec.modes, key=lambda mode: (mode.dynamic, not mode.inference))
    examiner = _Examiner()
    with (
        collecting_only_new_objects(),
        isolated(),
        interpreting_triton(cell.spec.device) as triton,
        suppress(PlayError, _UnsafeError),  # If the case raises, its eager run will say so.
    ):
        longest = cell.spec.cells(cell.target, cell.name)[mode]
        longest.play_eager(observer=lambda _: intercepting(is_custom, examiner.around))
    if triton.unsound:  # Garbage values are no evidence of anything but where the kernel writes.
        examiner.breaches = [each for each in examiner.breaches if each.code != rules.FAKE_LIES]
    if examiner.error:
        raise examiner.error
    return Contracts(distinct(examiner.breaches), list(dict.fromkeys(examiner.notes)))


@dataclass
class _Examiner:
    breaches: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: Exception | None = None  # The harness's own, which must not pass for the case's.
    busy: bool = False

    def around(self, op: Op, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        if self.busy:  # What a kernel calls, the compiler does not see.
            return proceed()
        self.busy = True
        try:
            self._examine(op, args, kwargs)
            self.busy = not is_composite(op)
            return proceed()
        finally:
            self.busy = False

    def _examine(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        try:
            found = examine(FrozenCall.of(op, args, kwargs))
        except (CannotFreezeError, RefusedError) as error:
            name = display_op_name(op.name())
            self.notes.append(f"The contract of {name} was not checked in some calls: {error}.")
        except Exception as error:
            self.error = error
        else:
            self.breaches += found
            if any(each.code in rules.OUT_OF_BOUNDS for each in found):
                raise _UnsafeError

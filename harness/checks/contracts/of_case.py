"""Examines each call that a case makes to a custom op in eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from harness._torch.isolation import isolated
from harness._torch.moved import raise_if_moved
from harness._torch.ops.interception import Args, Kwargs, intercepting
from harness._torch.ops.library import Op, is_composite, is_custom
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.options import Spec
from harness.checks.contracts.calls import CannotFreezeError, FrozenCall
from harness.checks.contracts.examining import RefusedError, distinct, examine
from harness.checks.contracts.rules import Breach, Rule
from harness.engine.play import plan, running_eager
from harness.engine.target import Target
from harness.graphs.canonical import display_op_name


@dataclass
class Contracts:
    breaches: list[Breach] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _UnsafeError(BaseException):
    """Ends the run before a kernel writes outside its arguments. No `except` of a case stops it."""


def check_contracts(target: Target, spec: Spec) -> Contracts:
    # The mode that makes the most calls, outside inference mode if the case runs there.
    mode = max(spec.modes, key=lambda mode: (mode.dynamic, not mode.inference))
    examiner = _Examiner()
    with (
        isolated(),
        interpreting_triton(spec.device) as triton,
        _ending_quietly(),
        running_eager(target, spec, mode) as program,
    ):
        for index, inputs in enumerate(plan(spec, mode)):
            arguments = program.arguments(inputs, index)
            with intercepting(is_custom, examiner.around):
                program.observe(arguments, index)
    if triton.unsound:  # Garbage values are no evidence of anything but where the kernel writes.
        examiner.breaches = [each for each in examiner.breaches if each.rule is not Rule.FAKE_LIES]
    if examiner.error:
        raise examiner.error
    return Contracts(distinct(examiner.breaches), list(dict.fromkeys(examiner.notes)))


@contextmanager
def _ending_quietly() -> Iterator[None]:
    """If the case raises, its eager run will too, and says so."""
    try:
        yield
    except (Exception, _UnsafeError) as error:
        raise_if_moved(error)


@dataclass
class _Examiner:
    breaches: list[Breach] = field(default_factory=list)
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
            if any(each.writes_out_of_bounds for each in found):
                raise _UnsafeError

"""A case's cells with their contracts and blame, and `check`, which runs them without pytest."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness._torch.moved import UnsupportedTorchError, raise_if_moved
from harness.api.options import Options, Spec, parse_options, require_device
from harness.checks.contracts.of_case import Contracts, check_contracts
from harness.checks.judging import run_cell
from harness.checks.verdict import CellResult, Evidence, Finding
from harness.diagnose.explaining import Explainer
from harness.engine.executor import Died, apart, can_fork, warm_up
from harness.engine.play import plan
from harness.engine.target import Target, check_target, own_name
from harness.model.errors import DeclarationError, points_at_user
from harness.model.modes import EAGER, Mode
from harness.model.report import REPLAYED, Failure, Report
from harness.system.heap import collecting_only_new_objects, with_room_for_frames

if TYPE_CHECKING:
    from typing_extensions import Unpack


def temporary_folder() -> Callable[[], Path]:
    """Made when it is first needed, and left for the user."""
    return functools.cache(lambda: Path(tempfile.mkdtemp(prefix="torch-op-harness-")))


@dataclass
class CaseRun:
    """Keeps what the cells of one case share."""

    target: Target
    name: str
    spec: Spec
    reproducer_folder: Callable[[], Path] | None

    @functools.cached_property
    def contracts(self) -> Contracts:
        with collecting_only_new_objects():
            return check_contracts(self.target, self.spec)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.target, self.name, self.spec, self.reproducer_folder)

    def cell(self, mode: Mode) -> CellResult:
        try:
            result = self._judged_or_unsupported(mode)
        except UnsupportedTorchError as error:
            return CellResult([Failure(EAGER, "crash", str(error))])
        result.notes += self.contracts.notes
        if self.spec.blame and result.failures:
            self._explainer.explain(mode, result, bool(self.contracts.breaches))
        return result

    def _judged_or_unsupported(self, mode: Mode) -> CellResult:
        try:
            return with_room_for_frames(lambda: self._judged(mode))
        except Exception as error:
            raise_if_moved(error)
            raise

    def _judged(self, mode: Mode) -> CellResult:
        breaches = self.contracts.breaches
        broken = [Finding("contract", str(each)) for each in breaches]
        run = functools.partial(run_cell, self.target, self.name, self.spec, mode, broken)
        is_dangerous = any(each.corrupts_memory for each in breaches)
        # A miscompile that is known to write wrongly may write past a buffer.
        is_marked = mode.backend == "inductor" and any(
            {"output", "mutation"} & set(bug.kinds) for bug in self.spec.bugs_in(mode)
        )
        if not (is_dangerous or is_marked):
            return run()
        result = CellResult()
        # Where even eager writes out of bounds, there is no reference to compare with.
        if any(each.writes_out_of_bounds for each in breaches) or (is_dangerous and not can_fork()):
            result.notes.append("The mode was not run, since the op could corrupt memory.")
            result.judge(mode, broken, self.spec.bugs_in(mode))
            return result
        warm_up(mode.backend if self.spec.backend is None else "inductor")
        answer = apart(run)
        if not isinstance(answer, Died):
            return answer
        result.judge(mode, [*broken, death(answer, self.spec, mode)], self.spec.bugs_in(mode))
        return result


def death(died: Died, spec: Spec, mode: Mode) -> Finding:
    evidence = Evidence(len(plan(spec, mode)) - 1, "Error")
    return Finding("crash", f"The process that ran this mode {died.how}", evidence=evidence)


@points_at_user
def check(
    fn: Target,
    inputs: Callable[..., object],
    *,
    golden: Literal[False] = False,
    **options: Unpack[Options],
) -> Report:
    """Compares `fn`, compiled in each mode, with eager. Takes the options of `case`."""
    if golden is not False:
        raise DeclarationError("check keeps no golden. Use `case`, or read `Report.graphs`.")
    specs = parse_options(inputs, options, extra=("inputs",))
    for spec in specs:
        check_target(fn, spec)
        require_device(spec)
    report = Report(modes=[str(mode) for mode in specs[0].modes], device=specs[0].device)
    folder = temporary_folder()
    for spec in specs:
        run = CaseRun(fn, own_name(fn), spec, folder)
        prefix = f"With params {spec.params_id}: " if spec.params_id else ""
        for mode in spec.modes:
            result = run.cell(mode)
            add_failures(report.failures, result.failures, prefix)
            add_failures(report.known, result.known, prefix)
            key = spec.label(mode)
            if result.skipped:
                report.not_run[key] = result.skipped
                continue
            report.replayed += [key] * (result.how == REPLAYED)
            report.graphs[key], report.logs[key] = result.graphs, result.log
            if notes := result.notes + spec.idle_expectations():
                report.notes[key] = notes
    report.failures.sort(key=lambda failure: failure.kind != "contract")
    return report


def add_failures(found: list[Failure], new: list[Failure], prefix: str) -> None:
    for failure in new:
        labelled = replace(failure, message=prefix + failure.message)
        if failure.mode != EAGER or labelled not in found:  # Eager's recur in each mode.
            found.append(labelled)

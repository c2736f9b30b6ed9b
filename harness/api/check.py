"""`check`, and the whole verdict on one cell, which pytest's items use too."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness._torch import devices
from harness.api.options import CaseOptions, check_target, parse_options, require_device
from harness.api.rank_launch import judge_on_ranks
from harness.checks.cell_run import compiled_though_refused, run_cell_safely
from harness.checks.contracts.of_case import check_contracts
from harness.checks.restarting import run_with_restart
from harness.checks.verdict import CellResult
from harness.diagnose.casts import note_on_casts
from harness.diagnose.explaining import explain
from harness.diagnose.variant_faults import add_other_sizes, add_variants
from harness.engine.cell import Cell
from harness.engine.target import Target, own_name
from harness.graphs.compilation import Printout
from harness.model.errors import DeclarationError, points_at_user
from harness.model.findings import EAGER_KINDS, Failure, add_failures, failures_by_kind
from harness.model.outcome import Outcome, attempt
from harness.model.report import REPLAYED, Report
from harness.model.unchecked import Unchecked, add_unchecked

if TYPE_CHECKING:
    from typing_extensions import Unpack


@points_at_user
def check(
    fn: Target,
    inputs: Callable[..., object],
    *,
    golden: Literal[False] = False,
    **options: Unpack[CaseOptions],
) -> Report:
    """Compares `fn`, compiled in each mode, with eager. Takes the options of `case`."""
    if golden is not False:
        raise DeclarationError("check keeps no golden. Use `case`, or read `Report.graphs`.")
    specs = parse_options(inputs, options, extra=("inputs",))
    for spec in specs:
        check_target(fn, spec)
        require_device(spec)
    report = Report(modes=[str(mode) for mode in specs[0].modes], device=specs[0].device)
    folder = TemporaryFolder()
    for spec in specs:
        label = spec.params_id and f"params {spec.params_id}"
        cells = spec.cells(fn, own_name(fn))
        results = {
            mode: _without_evidence(judge_cell(cell, folder)) for mode, cell in cells.items()
        }
        for mode in spec.modes:
            result, key = results[mode], cells[mode].label
            add_failures(report.failures, result.failures, label)
            add_failures(report.known, result.known, label)
            add_failures(report.torch_faults, result.torch_faults, label)
            add_unchecked(report.unchecked, result.unchecked, key)
            if result.skipped:
                report.not_run[key] = result.skipped
                continue
            if result.triton == REPLAYED:
                report.replayed.append(key)
            report.graphs[key], report.logs[key] = result.graphs, result.log
            if result.notes:
                report.notes[key] = result.notes
    report.failures.sort(key=lambda failure: failure.kind not in EAGER_KINDS)
    return report


def _without_evidence(result: CellResult) -> CellResult:
    return replace(result, compilations=[], printout=Printout())


def judge_cell(cell: Cell, reproducer_folder: Callable[[], Path] | None) -> CellResult:
    """Checks the contracts of the case's ops, runs the cell, and explains what fails."""
    outcome = attempt(lambda: Outcome(value=judge_on_ranks(cell, reproducer_folder, _judge_here)))
    return outcome.value or CellResult([Failure.of(outcome.findings)])


def _judge_here(cell: Cell, reproducer_folder: Callable[[], Path] | None) -> CellResult:
    if cell.spec.device != "cpu" and devices.is_poisoned():
        return CellResult.not_run(
            "An earlier CUDA fault has left this process unable to use the GPU."
        )
    contracts = cell.once(check_contracts, lambda: check_contracts(cell))
    result = run_with_restart(cell, contracts.findings, run_cell_safely)
    cell, result = compiled_though_refused(cell, result)
    idle = [Unchecked("expectation", text) for text in cell.spec.idle_expectations()]
    result.unchecked = list(dict.fromkeys([*result.unchecked, *contracts.unchecked, *idle]))
    if cell.spec.blame and result.failures:
        is_broken = any(each.kind == "contract" for each in contracts.findings)
        explain(cell, result, reproducer_folder, op_is_broken=is_broken)
    elif cell.spec.blame and not result.known:
        result.notes += note_on_casts(cell, result)
    if not (result.failures or result.known or result.skipped):
        add_other_sizes(cell, result)
        if cell.runner.varies_calls:
            add_variants(cell, result, reproducer_folder)
    result.notes = list(dict.fromkeys([*result.notes, *map(str, result.unchecked)]))
    if cell.spec.unchecked == "fail":
        result.failures += failures_by_kind([each.finding for each in result.unchecked], cell.mode)
    return result


@dataclass
class TemporaryFolder:
    """A folder that is made when it is first asked for, and left for the user."""

    _path: Path | None = None

    def __call__(self) -> Path:
        self._path = self._path or Path(tempfile.mkdtemp(prefix="torch-op-harness-"))
        return self._path

"""What one cell of a case leaves for the next: its eager run, and a compile that serves v1 too."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from harness._torch.compiler.readers import can_see_readers, noting_readers
from harness.checks.verdict import CellResult
from harness.compare.memory import holds_large_copies
from harness.engine.cell import Cell
from harness.engine.play import Observation
from harness.model.findings import Finding
from harness.subjects.eager_cell import run_eager

SERVED = "served"  # The key of a cell's result in `latest`.


def shared_eager_run(cell: Cell, may_keep: Callable[[], bool]) -> Observation | Finding:
    scenario, kept = cell.scenario, cell.shared.latest()
    grad = scenario.inference, scenario.no_backward
    key: Hashable = id(cell.spec.inputs), len(scenario.calls), scenario.cuda_graphs, grad
    if key in kept:
        eager, steps, _ = kept[key]
        scenario.steps.update(steps)
        assert isinstance(eager, Observation)
        return eager
    eager = run_eager(cell)
    is_unfit = isinstance(eager, Finding) or holds_large_copies() or not may_keep()
    if cell.spec.sharing and not cell.consensus.any(is_unfit):
        kept[key] = eager, dict(scenario.steps), cell.spec.inputs  # So that its id stays its own.
    return eager


def run_or_serve(cell: Cell, run: Callable[[], CellResult]) -> CellResult:
    """Gives a v1 cell its v2 twin's pass, if nothing in that run has read which version it was."""
    twin = replace(cell, mode=cell.mode._replace(functionalization="v1" if cell.mode.v2 else "v2"))
    if not (_are_alike(cell, twin) and can_see_readers()):
        return run()
    kept = cell.shared.latest()
    if not cell.mode.v2:
        served: CellResult | None = kept.pop((SERVED, cell.mode), None)
        return served or run()
    with noting_readers() as readers:
        result = run()
    if not (cell.consensus.any(readers) or result.failures or result.skipped):
        note = f"The compile of {cell.mode} served here: nothing in it depended on v1 or v2."
        kept[SERVED, twin.mode] = replace(
            result,
            failures=[],
            torch_faults=[],
            notes=[*result.notes, note],
            unchecked=list(result.unchecked),
            served_by=str(cell.mode),
        )
    return result


def _are_alike(cell: Cell, twin: Cell) -> bool:
    """The keys of torch's caches have the setting in them, and a known bug may run apart."""
    if not (cell.spec.sharing and cell.mode.functionalization and twin.mode in cell.spec.modes):
        return False
    is_marked = cell.known_bugs or twin.known_bugs
    return not (cell.runner.uses_caches or is_marked) and cell.expectations == twin.expectations

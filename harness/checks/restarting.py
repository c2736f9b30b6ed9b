"""`restart`: a cell fills a cache, and a second process runs it again from there."""

import difflib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from harness.checks.cache_keys import blind_spots
from harness.checks.cell_run import cell_trial, result_of, run_cell, run_cell_safely
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell
from harness.execute.spawning import SpawnExecutor
from harness.execute.trials import run_trial
from harness.graphs.compilation import FX_CACHE, Compilation, Lookup
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.report import REPLAYED
from harness.model.unchecked import Unchecked
from harness.runners.runner import Suspect
from harness.runners.stock import CACHE

_WARM = "The process that filled the cache is right, and so is this one with an empty cache."
_ELSEWHERE = "Only a second process gets this wrong, and it does so with an empty cache too."
_WIDTH, _COLD_RUNS = 160, 3
_Run = Callable[[Cell, Sequence[Finding]], CellResult]


@functools.cache
def _second_process() -> SpawnExecutor:
    return SpawnExecutor()


def run_with_restart(
    cell: Cell, breaches: Sequence[Finding] = (), run: _Run = run_cell
) -> CellResult:
    """Runs the cell with `run`, or in two processes if its runner restarts."""
    if not cell.runner.restarts:
        return run(cell, breaches)
    if cell.consensus.is_shared:
        return CellResult.not_run("`restart` starts a second process, which ranks do not have.")
    marks = [(replace(bug, strict=False), [cell.mode]) for bug in cell.known_bugs]
    lenient = replace(cell, spec=replace(cell.spec, known_bugs=marks))
    with tempfile.TemporaryDirectory() as folder:
        caching = replace(lenient, runner=replace(cell.runner, cache_folder=folder))
        result = run_cell_safely(caching, breaches)
        if not (result.failures or result.known or result.skipped):
            _restart(caching, result)
    if result.skipped:
        return result
    found = [each for failure in (*result.failures, *result.known) for each in failure.findings]
    result.known_reasons = []
    return result.judged(cell.mode, found, cell.known_bugs)


def _restart(cell: Cell, cold: CellResult) -> None:
    warm = _run_elsewhere(cell)
    if warm.skipped:
        cold.skipped = warm.skipped
        cold.unchecked.append(Unchecked("not_run", warm.skipped))
    elif warm.failures or warm.known:
        cold.failures, cold.known = warm.failures, warm.known
        empty = replace(cell, runner=replace(cell.runner, cache_folder=""))
        # One run may be right by chance.
        is_right_cold = not any(_run_elsewhere(empty).failures for _ in range(_COLD_RUNS))
        cold.suspect = Suspect(CACHE, "a second process, from the first one's cache", [_WARM])
        if not is_right_cold:
            cold.suspect = Suspect("unknown", "", [_ELSEWHERE], is_torchs=False)
    elif cold.triton != REPLAYED:
        reasons = dict.fromkeys(_misses(cold.compilations, warm.compilations))
        cold.unchecked += [
            Unchecked("cache", f"A second process compiles again: {x}.") for x in reasons
        ]
        if not reasons:
            cold.notes.append("A second process took every graph from the cache.")
        cold.unchecked += blind_spots(cell, cold.compilations, warm.compilations)


def _run_elsewhere(cell: Cell) -> CellResult:
    # The first process has judged the graphs, which a hit does not log.
    there = replace(cell, spec=replace(cell.spec, expectations=[]))
    outcome = run_trial(cell_trial(functools.partial(run_cell, there)), _second_process())
    if found := outcome.value and outcome.value.findings:
        _second_process().close()  # Wrong code may have harmed it.
        # It has imported the case's modules, but knows nothing of what ran since.
        if broken := next((each for each in found if each.at_fault == "case"), None):
            why = f"It needs a second process, and there {broken.observed or broken.headline}"
            outcome = Outcome.not_checked(why)
    return result_of(cell, outcome)


def _misses(cold: Sequence[Compilation], warm: Sequence[Compilation]) -> Iterator[str]:
    earlier = [each for compilation in cold for each in _of_inductor(compilation)]
    for compilation in warm:
        lookups = _of_inductor(compilation)
        if not (lookups or compilation.is_untraced or _is_empty(compilation)):
            yield "it asks no cache. They are switched off, or the backend does not use Inductor"
        for lookup in lookups:
            if lookup.state == "bypass":
                reason = lookup.reason.partition("\n")[0].rstrip(".")
                yield f"torch bypasses {FX_CACHE} ({reason})"
            elif lookup.state == "miss":
                yield _why_missed(lookup, earlier)


def _of_inductor(compilation: Compilation) -> list[Lookup]:
    return [each for each in compilation.lookups if each.cache == FX_CACHE]


def _is_empty(compilation: Compilation) -> bool:
    """Whether Inductor got nothing to compile."""
    graphs = compilation.graphs("post_grad")
    return bool(graphs) and not any(graph.nodes for graph in graphs)


def _why_missed(lookup: Lookup, earlier: Sequence[Lookup]) -> str:
    if any(each.key == lookup.key for each in earlier):
        return "its key is the first one's, under which torch saved nothing that fits"
    nearest = max(earlier, key=lambda each: len({*each.parts} & {*lookup.parts}), default=None)
    changes = difflib.ndiff(nearest.parts if nearest else [], lookup.parts)
    # A part is "[hash] name: value".
    names = (line.partition("] ")[2].partition(": ")[0] for line in changes if line[0] == "+")
    parts = ", ".join(dict.fromkeys(names))[:_WIDTH] or "its parts"
    return f"its key differs from the first one's in {parts}"

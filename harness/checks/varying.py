"""Runs a cell again for each variant of its first call that eager takes."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch

from harness._torch.isolation import isolated
from harness._torch.triton.interpreter import interpreting_triton
from harness.checks.cell_run import cell_trial, result_of, run_cell
from harness.checks.contracts import rules
from harness.checks.contracts.of_case import check_contracts
from harness.checks.judge import find_differences
from harness.checks.verdict import CellResult
from harness.compare.comparison import OUTSIDE_VIEW
from harness.compare.memory import equal
from harness.engine.arguments import Arguments
from harness.engine.cell import Cell, Shared
from harness.engine.play import PlayError
from harness.engine.scenario import Inputs
from harness.engine.survey import survey
from harness.engine.varied_arguments import call_args, changed, unchanged
from harness.execute.choosing import safest_executor, start_compiler
from harness.execute.trials import Trial, run_trial
from harness.model.errors import first_line
from harness.model.outcome import Outcome
from harness.runners.confirm import NO_GRAPH
from harness.variants import variants_for
from harness.variants.variant import FOR_STOCK, CallArgs, Variant, combined

_TIMEOUT = 120  # Seconds, for eager. With other values, a loop may never end.


@dataclass
class ChosenVariants:
    order: Sequence[str]  # The names of the function's arguments.
    taken: list[Variant] = field(default_factory=list)
    skipped: list[tuple[Variant, str]] = field(default_factory=list)  # Each with the reason.

    def calls(self, cell: Cell, variant: Variant) -> list[Inputs]:
        """Returns the later calls that the variant makes."""
        first = replace(cell.spec.inputs[0], label=variant.title, is_guess=variant.is_guess)
        changes = variant.change, *variant.later
        return [replace(first, change=functools.partial(changed, self.order, x)) for x in changes]


def choose_variants(cell: Cell) -> ChosenVariants:
    """Finds one variant of each kind, which changes all the arguments that eager lets change."""
    order, candidates = _candidates(cell)
    chosen, by_title = ChosenVariants(order), {each.title: each for each in candidates}
    for variant in map(by_title.__getitem__, cell.consensus.common(by_title)):
        if variant.word in cell.spec.unsupported:
            continue
        while True:
            refusals = _refusals(cell, variant, chosen.calls(cell, variant))
            if not (refusal := _why_not(variant, refusals)) or not variant.fallback:
                break
            variant = variant.fallback
        if refusal:
            chosen.skipped.append((variant, refusal))
        else:
            changes = zip((variant.change, *variant.later), refusals, strict=True)
            first, *later = (change for change, why in changes if not why)
            chosen.taken.append(replace(variant, change=first, later=later))
    return replace(chosen, taken=combined(chosen.taken))


def _candidates(cell: Cell) -> tuple[Sequence[str], list[Variant]]:
    given: list[tuple[Sequence[str], CallArgs]] = []

    def observer(arguments: Arguments) -> nullcontext[None]:
        given.append((arguments.order, call_args(arguments)))
        return nullcontext()

    with interpreting_triton(cell.spec.device), isolated():
        (call,) = cell.play_eager(cell.scenario.up_to(0), observer=observer).calls
        written = [
            path
            for path, view in call.after.views.items()
            if (start := call.start(path))
            and not equal(call.before.bytes(start), call.after.bytes(view))
        ]
        order, args = given[0]
        with torch.inference_mode(cell.mode.inference), torch.no_grad():
            return order, list(variants_for(FOR_STOCK, replace(args, written=written)))


def _why_not(variant: Variant, refusals: Sequence[str]) -> str:
    """Of a guess, any call that eager takes will do."""
    return "" if variant.is_guess and not all(refusals) else next(filter(None, refusals), "")


def _refusals(cell: Cell, variant: Variant, calls: Sequence[Inputs]) -> list[str]:
    """Returns, for each of the variant's calls, why it is not for this case, if it is not."""

    def task() -> Outcome[list[str]]:
        with interpreting_triton(cell.spec.device), isolated():
            survey(cell)
            return Outcome(value=[_try_in_eager(cell, variant, each) for each in calls])

    outcome = run_trial(Trial(task), timeout=_TIMEOUT)
    why = f"in eager, {outcome.reason[:1].lower()}{outcome.reason[1:].removesuffix('.')}"
    return list(map(cell.consensus.first, outcome.value or [why] * len(calls)))


def _try_in_eager(cell: Cell, variant: Variant, call: Inputs) -> str:
    try:
        seen = cell.play_eager(replace(cell.scenario, calls=[call], steps={}))
    except PlayError as stop:
        return f"eager raises {first_line(stop.error)}"
    # Random numbers are dealt out in the order of memory.
    if not variant.keeps_values or cell.consensus.any(cell.scenario.state.draws):
        return ""
    plain = with_calls(cell, [])
    for each in find_differences(plain, plain.play_eager(), seen).findings:
        if each.kind in ("output", "mutation", "gradient") and each.code != OUTSIDE_VIEW:
            return f"eager itself gives another `{each.subject}`, as if a kernel ignored layouts"
    return ""


def with_calls(cell: Cell, later: Sequence[Inputs]) -> Cell:
    """Returns the cell with the case's first call, and then these variants of it."""
    inputs = [replace(cell.spec.inputs[0], change=unchanged), *later]
    marks = [(replace(bug, strict=False), [cell.mode]) for bug in cell.known_bugs]
    spec = replace(cell.spec, inputs=inputs, modes=[cell.mode], expectations=[], known_bugs=marks)
    return replace(cell, spec=spec, shared=Shared())


def run_variant(cell: Cell) -> CellResult:
    """Runs what `with_calls` has made. A broken contract counts if the cell is wrong too."""

    def task() -> CellResult:
        breaches = check_contracts(cell).findings
        if wild := next((each for each in breaches if each.code in rules.OUT_OF_BOUNDS), None):
            return CellResult(skipped=f"it could corrupt memory: {wild.headline}")
        result = run_cell(cell)
        untested = (x for x in result.findings if x.at_fault == "case" or x.code == NO_GRAPH)
        if fault := next(untested, None):
            return CellResult(skipped=fault.observed or fault.headline)
        if not result.miscompiles:
            return result
        return result.judged(cell.mode, [*breaches, *result.findings], cell.known_bugs)

    safest_executor().warm_up(start_compiler, cell.runner.may_use_inductor)
    return result_of(cell, run_trial(cell_trial(task)))

"""Adds a cell's variants to its result, and tells torch's faults in them from the case's."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.checks.cell_run import cell_trial, result_of, run_cell
from harness.checks.varying import choose_variants, run_variant, with_calls
from harness.checks.verdict import CellResult
from harness.diagnose.explaining import explain
from harness.engine.cell import Cell
from harness.execute.choosing import safest_executor
from harness.execute.trials import run_trial
from harness.model.findings import Blame, Failure
from harness.model.report import count
from harness.model.unchecked import Unchecked
from harness.runners.stock import STOCK
from harness.variants.variant import Variant

_UNCHECKED_SIZES = (
    "That is what the first package does with a size or stride for which it was not exported. "
    "Export such sizes as dynamic, or set AOTI_RUNTIME_CHECK_INPUTS=1 to get an error."
)


def add_variants(cell: Cell, result: CellResult, folder: Callable[[], Path] | None) -> None:
    chosen = cell.once((choose_variants, cell.mode.inference), lambda: choose_variants(cell))
    skipped, ran = list(chosen.skipped), []
    guesses = [each for each in chosen.taken if each.is_guess]
    # They share their compiles, and only if something goes wrong does each get a run of its own.
    calls = [call for each in guesses for call in chosen.calls(cell, each)]
    together = run_variant(with_calls(cell, calls)) if guesses[1:] else None
    if together and (together.failures or together.known or together.skipped):
        together = None
    for variant in chosen.taken:
        varied = with_calls(cell, chosen.calls(cell, variant))
        own = together if together and variant.is_guess else run_variant(varied)
        if own.skipped:
            skipped.append((variant, own.skipped.removesuffix(".")))
            continue
        ran.append(variant.title)
        result.notes += [each for each in own.notes if f"({variant.title})" in each]
        if own.known:
            result.notes.append(f"With {variant.title}, a known bug shows.")
        if not own.failures:
            continue
        is_torchs = _is_torchs(varied, own)
        if cell.spec.blame:
            is_broken = any(each.kind == "contract" for each in own.findings)
            name = "-".join([cell.name, variant.word, *variant.paths])
            is_listed = is_torchs and not cell.spec.strict
            explain(replace(varied, name=name), own, folder, is_broken, only_if_new=is_listed)
        failures = _with_advice(own.failures, variant)
        ours = [each for each in failures if each.is_internal]
        failures = [each for each in failures if not each.is_internal]
        if is_torchs:
            result.torch_faults += failures
        result.failures += ours if is_torchs and not cell.spec.strict else failures + ours
    result.notes.append(f"{count(len(ran), 'variant')} ran{': ' if ran else ''}{'; '.join(ran)}.")
    for variant, why in skipped:
        text = f"No later call was made with {variant.title}: {why}."
        if variant.is_guess:
            result.notes.append(text)
        else:
            result.unchecked.append(Unchecked("variant", text))


def add_other_sizes(cell: Cell, result: CellResult) -> None:
    """Lists it if the first package takes a call for which the cell has made another."""
    runner, is_safe = cell.runner.without_guards(), safest_executor().isolates
    if not (runner and result.compilations[1:] and is_safe) or cell.consensus.is_shared:
        return
    first = cell.under(runner)
    own = result_of(first, run_trial(cell_trial(lambda: run_cell(first))))
    result.failures += [each for each in own.failures if each.is_internal]
    if wrong := [each for each in own.miscompiles if each.code != "raised"]:
        failure = replace(Failure.of(wrong[:1], cell.mode), blame=Blame("aoti"))
        result.torch_faults.append(failure := failure.followed_by(_UNCHECKED_SIZES))
        result.failures += [failure] * cell.spec.strict


def _is_torchs(cell: Cell, result: CellResult) -> bool:
    """Whether the variant goes wrong with sound ops, and without the case's passes or backend."""
    if not all(each.is_miscompile and not each.op for each in result.findings):
        return False
    if not (cell.spec.passes or cell.runner.may_rewrite):
        return True
    plain = replace(cell, spec=cell.spec.without_passes()).under(STOCK)
    return bool(run_variant(plain).miscompiles)


def _with_advice(failures: list[Failure], variant: Variant) -> list[Failure]:
    advice = f"If no caller does that, give the case unsupported={variant.word!r}."
    *others, last = (replace(each, use=variant.title) for each in failures)
    return [
        *others,
        last.followed_by(f"Only a later call with {variant.title} shows this. {advice}"),
    ]

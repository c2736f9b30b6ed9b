"""Adds a cell's variants to its result, and tells torch's faults in them from the case's."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.checks.varying import choose_variants, run_variant, with_calls
from harness.checks.verdict import CellResult
from harness.diagnose.explaining import explain
from harness.engine.cell import Cell
from harness.model.findings import Failure
from harness.model.report import count
from harness.model.unchecked import Unchecked
from harness.runners.stock import STOCK
from harness.variants.variant import Variant


def add_variants(cell: Cell, result: CellResult, folder: Callable[[], Path] | None) -> None:
    chosen = cell.once((choose_variants, cell.mode.inference), lambda: choose_variants(cell))
    skipped, ran = dict(chosen.skipped), []
    for variant in chosen.taken:
        varied = with_calls(cell, chosen.changes(variant), variant.title)
        own = run_variant(varied)
        if own.skipped:
            skipped[variant.title] = own.skipped.removesuffix(".")
            continue
        ran.append(variant.title)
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
    result.unchecked += [
        Unchecked("variant", f"No later call was made with {title}: {why}.")
        for title, why in skipped.items()
    ]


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

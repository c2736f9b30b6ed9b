"""The results of `--harness-audit`, as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from harness.model.report import ONLY_IN_EAGER, count
from harness.results.audit_record import AuditRecord
from harness.results.record import Record

_COLUMNS = (
    "op",
    "audited",
    "contract only",
    "variants",
    "skipped",
    "crashed",
    "op's faults",
    "torch's",
    "",
)


def audit_sections(
    ops: Sequence[AuditRecord], problems: Sequence[Record], verbose: bool, baseline: Sequence[str]
) -> Iterator[tuple[str, str]]:
    for op in ops:
        texts = _faults(op)
        if verbose or (op.failed and not texts):
            texts += op.explained(op.torch_faults)
        if verbose:
            texts += [f"skipped: {title}: {why}" for title, why in op.skipped.items()]
            texts += [f"crashed: {title}: {why}" for title, why in op.crashed.items()]
            texts += [f"note: {each}" for each in op.notes]
        if texts:
            yield f"audit of {op.case}", "\n".join(texts)
    lines = _table([each for each in ops if each.was_tested or each.reason])
    if idle := [each.case for each in ops if not (each.was_tested or each.reason)]:
        lines += ["", f"{count(len(idle), 'op')} that no test called:"]
        lines += textwrap.wrap(" ".join(idle), 100, initial_indent="  ", subsequent_indent="  ")
    lines += [f"not checked in {each.case}: {entry}" for each in ops for entry in each.unchecked]
    lines += _scope([each for each in ops if each.audited])
    if not verbose and any(x.torch_faults or x.skipped or x.crashed or x.notes for x in ops):
        lines += ["-v shows the notes, what was skipped or crashed, and what torch miscompiles."]
    lines += baseline
    lines += [failure.message for each in problems for failure in each.failures]
    yield "audit by op", "\n".join(lines)


def _scope(audited: Sequence[AuditRecord]) -> Iterator[str]:
    yield ""
    if any(_faults(each) for each in audited):
        yield "An op's faults include those of the kernels that it calls. torch's are miscompiles."
    if any(ONLY_IN_EAGER in each.skipped.values() for each in audited):
        yield "Nothing was compiled. Without --harness-modes=eager, each op is compiled too."
    if unaided := sum(not each.has_reference for each in audited):
        yield (
            f"{unaided} of {count(len(audited), 'op')} had no reference, so most wrong values "
            "would not show. The hook pytest_harness_references() gives them."
        )
    if noted := sum(bool(each.notes) for each in audited):
        yield f"{count(noted, 'op')} gave NaN for made-up values, which may be invalid."


def _faults(op: AuditRecord) -> list[str]:
    return op.explained(each for each in op.failures if each not in op.torch_faults)


def _table(ops: Sequence[AuditRecord]) -> list[str]:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for each in ops:
        counts = map(
            len, (each.skipped, each.crashed, _faults(each), each.explained(each.torch_faults))
        )
        numbers = each.audited, each.checked, each.variants, *counts
        rows.append((each.case, *map(str, numbers), each.verdict))
    widths = [max(len(row[column]) for row in rows) for column in range(len(_COLUMNS))]
    lines = [
        "  ".join(
            cell.rjust(width) if 0 < column < len(_COLUMNS) - 1 else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    blames = [x.blame for each in ops for x in each.torch_faults if x.blame]
    known = sorted({name for blame in blames for name in blame.looks_like})
    lines += [f"torch's faults look like: {', '.join(known)}"] if known else []
    return lines if ops else []

"""The results of `--harness-audit`, as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from harness.model.report import count
from harness.results.audit_record import AuditRecord
from harness.results.record import Record

_COLUMNS = ("op", "audited", "contract only", "variants", "skipped", "op's faults", "torch's", "")


def audit_sections(
    ops: Sequence[AuditRecord], problems: Sequence[Record], verbose: bool
) -> Iterator[tuple[str, str]]:
    for op in ops:
        texts = _faults(op)
        if verbose or (op.failed and not texts):
            texts += op.explained(op.torch_faults)
        if verbose:
            texts += [f"skipped: {title}: {why}" for title, why in op.skipped.items()]
        if texts:
            yield f"audit of {op.case}", "\n".join(texts)
    lines = _table([each for each in ops if each.was_tested or each.reason])
    if idle := [each.case for each in ops if not (each.was_tested or each.reason)]:
        lines += ["", f"{count(len(idle), 'op')} that no test called:"]
        lines += textwrap.wrap(" ".join(idle), 100, initial_indent="  ", subsequent_indent="  ")
    lines += [f"not checked in {each.case}: {entry}" for each in ops for entry in each.unchecked]
    if not verbose and any(each.torch_faults or each.skipped for each in ops):
        lines += ["", "-v shows what was skipped, and what torch miscompiles for any op."]
    lines += [failure.message for each in problems for failure in each.failures]
    yield "audit by op", "\n".join(lines)


def _faults(op: AuditRecord) -> list[str]:
    return op.explained(each for each in op.failures if each not in op.torch_faults)


def _table(ops: Sequence[AuditRecord]) -> list[str]:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for each in ops:
        verdict = "ok" if each.was_tested else f"not audited: {each.reason}"
        verdict = "FAILED" if each.failed else verdict
        counts = map(len, (each.skipped, _faults(each), each.explained(each.torch_faults)))
        numbers = each.audited, each.checked, each.variants, *counts
        rows.append((each.case, *map(str, numbers), verdict))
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

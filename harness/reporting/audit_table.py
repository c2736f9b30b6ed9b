"""The results of `--harness-audit`, as plain data and as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from harness.model.findings import Failure
from harness.model.report import AuditReport, count

_COLUMNS = ("op", "audited", "contract only", "variants", "skipped", "op's faults", "torch's", "")


@dataclass
class OpResult:
    audited: int = 0
    checked: int = 0
    variants: int = 0
    # Each by its identity, so that workers which met one fault tell it once.
    faults: dict[str, str] = field(default_factory=dict)
    torch_faults: dict[str, str] = field(default_factory=dict)
    known_bugs: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: bool = False
    left_out: str = ""
    unchecked: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, report: AuditReport, audited: int, checked: int) -> OpResult:
        def explained(failures: list[Failure]) -> dict[str, str]:
            # Which test's call showed a fault makes no difference.
            alike = [replace(each, label="") for each in failures]
            keys = dict.fromkeys(repr(each.identity) for each in alike)
            return dict(zip(keys, report.explanations(alike), strict=True))

        blames = [each.blame for each in report.torch_faults if each.blame]
        return cls(
            audited,
            checked,
            len(report.variants),
            explained([each for each in report.failures if each not in report.torch_faults]),
            explained(report.torch_faults),
            sorted({name for blame in blames for name in blame.looks_like}),
            report.skipped,
            not report.ok,
            unchecked=list(map(str, report.unchecked)),
        )

    def add(self, other: OpResult) -> None:
        self.audited += other.audited
        self.checked += other.checked
        self.variants += other.variants
        self.faults = other.faults | self.faults
        self.torch_faults = other.torch_faults | self.torch_faults
        self.known_bugs = sorted({*self.known_bugs, *other.known_bugs})
        self.skipped |= other.skipped
        self.failed |= other.failed
        self.unchecked = sorted({*self.unchecked, *other.unchecked})
        self.left_out = self.left_out or other.left_out

    @property
    def was_tested(self) -> bool:
        return bool(self.audited or self.checked)


@dataclass
class AuditResults:
    namespaces: list[str]
    ops: dict[str, OpResult] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def merge(self, data: Mapping[str, Any]) -> None:
        self.errors = list(dict.fromkeys([*self.errors, *data["errors"]]))
        for name, result in data["ops"].items():
            self.ops.setdefault(name, OpResult()).add(OpResult(**result))

    @property
    def failed(self) -> bool:
        return any(self._problems()) or any(result.failed for result in self.ops.values())

    def _problems(self) -> Iterator[str]:
        yield from self.errors
        for namespace in [] if self.errors else self.namespaces:
            own = [
                each
                for name, each in self.ops.items()
                if name.startswith((f"{namespace}::", f"{namespace}."))
            ]
            if not own:
                yield f"Nothing was audited in {namespace!r}: the tests loaded no such op."
            elif not any(each.was_tested for each in own):
                yield f"Nothing was audited in {namespace!r}: no test made a usable call."

    def sections(self, verbose: bool) -> Iterator[tuple[str, str]]:
        ops = dict(sorted(self.ops.items()))
        for name, result in ops.items():
            texts = list(result.faults.values())
            if verbose or (result.failed and not texts):
                texts += result.torch_faults.values()
            if verbose:
                texts += [f"skipped: {title}: {why}" for title, why in result.skipped.items()]
            if texts:
                yield f"audit of {name}", "\n".join(texts)
        lines = _table(
            {name: each for name, each in ops.items() if each.was_tested or each.left_out}
        )
        if idle := [name for name, each in ops.items() if not (each.was_tested or each.left_out)]:
            lines += ["", f"{count(len(idle), 'op')} that no test called:"]
            lines += textwrap.wrap(" ".join(idle), 100, initial_indent="  ", subsequent_indent="  ")
        lines += [
            f"not checked in {n}: {text}" for n, each in ops.items() for text in each.unchecked
        ]
        if not verbose and any(each.torch_faults or each.skipped for each in ops.values()):
            lines += ["", "-v shows what was skipped, and what torch miscompiles for any op."]
        yield "audit by op", "\n".join([*lines, *self._problems()])


def _table(ops: Mapping[str, OpResult]) -> list[str]:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for name, each in ops.items():
        verdict = "ok" if each.was_tested else f"not audited: {each.left_out}"
        verdict = "FAILED" if each.failed else verdict
        counts = map(len, (each.skipped, each.faults, each.torch_faults))
        numbers = each.audited, each.checked, each.variants, *counts
        rows.append((name, *map(str, numbers), verdict))
    widths = [max(len(row[column]) for row in rows) for column in range(len(_COLUMNS))]
    lines = [
        "  ".join(
            cell.rjust(width) if 0 < column < len(_COLUMNS) - 1 else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    known = sorted({name for each in ops.values() for name in each.known_bugs})
    lines += [f"torch's faults look like: {', '.join(known)}"] if known else []
    return lines if ops else []

"""What `--harness-audit` learns of each op."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from harness.model.findings import Failure
from harness.model.modes import AUDIT
from harness.model.report import AuditReport
from harness.results.journal import Journal
from harness.results.record import Record


@dataclass(kw_only=True)
class AuditRecord(Record):
    """One op, in one process. `reason` says why calls of it were not audited."""

    audited: int = 0  # Calls.
    checked: int = 0  # Those of which only the contract was checked.
    variants: int = 0
    modes: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: bool = False

    def with_report(self, report: AuditReport) -> AuditRecord:
        return replace(
            self,
            failures=report.failures,
            torch_faults=report.torch_faults,
            unchecked=report.unchecked,
            variants=len(report.variants),
            modes=report.modes,
            skipped=report.skipped,
            failed=not report.ok,
        )

    @property
    def was_tested(self) -> bool:
        return bool(self.audited or self.checked)

    def explained(self, failures: Iterable[Failure]) -> list[str]:
        """Returns a text for each fault. Which test's call showed it makes no difference."""
        return AuditReport(self.modes).explanations(replace(each, label="") for each in failures)

    def add(self, other: AuditRecord) -> None:
        self.audited += other.audited
        self.checked += other.checked
        self.variants += other.variants
        self.failures = self.failures + other.failures
        self.torch_faults = self.torch_faults + other.torch_faults
        self.unchecked = list(dict.fromkeys([*self.unchecked, *other.unchecked]))
        self.modes = list(dict.fromkeys([*self.modes, *other.modes]))
        self.skipped = self.skipped | other.skipped
        self.failed |= other.failed
        for name in ("reason", "torch", "ran_on"):
            setattr(self, name, getattr(self, name) or getattr(other, name))


def merged_audits(journal: Journal) -> list[AuditRecord]:
    """Returns one record for each op, with its outcome."""
    ops: dict[str, AuditRecord] = {}
    for each in journal.records(AuditRecord):
        ops.setdefault(each.case, AuditRecord(each.case, AUDIT)).add(each)
    for each in ops.values():
        each.outcome = "passed" if each.was_tested else "skipped"
        if each.failed:
            each.outcome = each.failures[0].kind if each.failures else "error"
            each.reason = each.reason or ("" if each.failures else "No call could be audited.")
    return [ops[name] for name in sorted(ops)]

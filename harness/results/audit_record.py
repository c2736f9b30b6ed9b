"""What `--harness-audit` learns of each op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from harness.model.findings import Failure
from harness.model.modes import AUDIT, EAGER
from harness.model.report import AuditReport
from harness.results.journal import Journal
from harness.results.record import Record

UNFINISHED = "the run ended first"
PLANNED = "planned audits"  # In the journal: by op, how many of its calls are to be audited.


@dataclass(kw_only=True)
class AuditRecord(Record):
    """One op, in one process. `reason` says why calls of it were not audited."""

    audited: int = 0  # Calls.
    checked: int = 0  # Those of which only the contract was checked.
    finished: int = 0  # Those that have had their turn, whether or not they could run.
    seconds: float = 0.0
    variants: int = 0
    modes: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    crashed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)  # The baseline's entries that have shown.
    has_reference: bool = False
    too_small: str = ""  # Why none of its calls could show much.
    failed: bool = False

    def with_report(
        self, report: AuditReport, accepted: Callable[[Failure], list[str]]
    ) -> AuditRecord:
        """`accepted` gives the baseline's entries for a failure, if it has them all."""
        failures = [each for each in report.failures if not accepted(each)]
        return replace(
            self,
            failures=failures,
            accepted=[entry for each in report.failures for entry in accepted(each)],
            torch_faults=report.torch_faults,
            unchecked=report.unchecked,
            variants=len(report.variants),
            modes=report.modes,
            skipped=report.skipped,
            crashed=report.crashed,
            notes=report.notes.get(EAGER, []),
            too_small=report.too_small,
            reason=next(iter(report.not_run.values()), ""),
            failed=bool(failures),
        )

    @property
    def verdict(self) -> str:
        if self.failed:
            return "FAILED"
        if not self.was_tested or self.reason == UNFINISHED:
            return f"not audited: {self.reason}"
        if self.accepted:
            return "accepted"
        return f"too small to tell: {self.too_small}" if self.too_small else "ok"

    @property
    def was_tested(self) -> bool:
        return bool(self.audited or self.checked)

    def explained(self, failures: Iterable[Failure]) -> list[str]:
        """Returns a text for each fault. Which test's call showed it makes no difference."""
        return AuditReport(self.modes).explanations(replace(each, label="") for each in failures)

    def add(self, other: AuditRecord) -> None:
        if other.was_tested:
            is_small = other.too_small and (self.too_small or not self.was_tested)
            self.too_small = other.too_small if is_small else ""
        self.finished += other.finished
        self.seconds += other.seconds
        self.crashed = self.crashed | other.crashed
        self.notes, self.accepted = self.notes + other.notes, self.accepted + other.accepted
        self.has_reference |= other.has_reference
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
    for name, planned in journal.notes(PLANNED).items():
        if ops.setdefault(name, AuditRecord(name, AUDIT)).finished < planned:
            ops[name].reason = UNFINISHED
    for each in ops.values():
        each.outcome = "passed" if each.was_tested and not each.too_small else "skipped"
        each.reason = each.reason or each.too_small
        if each.failed:
            each.outcome = each.failures[0].kind
    return [ops[name] for name in sorted(ops)]

"""Reads what pytest has made of a cell."""

import pytest

from harness.model.report import REPLAYED
from harness.results.record import Record


def add_report(record: Record, report: pytest.TestReport) -> None:
    if not (outcome := _outcome_of(report, record)):
        return
    record.outcome = outcome
    if isinstance(report.longrepr, tuple):
        record.reason = report.longrepr[2]
    elif not record.failures:
        crash = getattr(report.longrepr, "reprcrash", None)
        record.reason = getattr(report, "wasxfail", crash.message if crash else report.longreprtext)


def _outcome_of(report: pytest.TestReport, record: Record) -> str | None:
    """A key of OUTCOME_LETTERS, or None for a set-up or teardown that went well."""
    if report.failed:
        if report.when == "call" and record.failures:
            return record.failures[0].kind
        # xdist reports the death of a worker in a phase of its own.
        return "error" if report.when in ("setup", "call", "teardown") else "crash"
    if report.skipped:
        return "known bug" if hasattr(report, "wasxfail") else "skipped"
    if report.when != "call":
        return None
    return "replayed" if record.triton == REPLAYED else "passed"

"""What the controller knows of each cell. Records are plain data, since they cross xdist's wire."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pytest

from harness.goldens.inventory import slot_from_wire, slot_to_wire
from harness.goldens.judging import CellGraphs
from harness.graphs.diff.changes import GraphChange
from harness.graphs.notes import Place
from harness.model.findings import NO_CXX_COMPILER, Failure, Finding
from harness.model.modes import Mode
from harness.model.report import REPLAYED
from harness.model.unchecked import Unchecked

# What became of a cell, with its letter in a grid.
OUTCOME_LETTERS = {
    "contract": "T",
    "reference": "F",
    "crash": "C",
    "output": "O",
    "mutation": "M",
    "metadata": "D",
    "aliasing": "A",
    "gradient": "R",
    "expectation": "E",
    "golden": "G",
    "unchecked": "U",
    "error": "!",
    "passed": ".",
    "accepted": "+",
    "replayed": "r",
    "known bug": "x",
    "skipped": "s",
    "not run": "-",
}
FINE_OUTCOMES = ("passed", "accepted", "replayed", "known bug", "skipped")


@dataclass
class CellRecord:
    """What a worker tells the controller."""

    case: str  # The node id, less the mode.
    mode: str
    failures: list[Failure] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    torch_faults: list[Failure] = field(default_factory=list)  # Those that do not fail the cell.
    log: str = ""
    ran_on: str = ""  # The device's own name. Empty until the cell has been judged.
    triton: str = ""
    served_by: str = ""  # The mode whose compile it has.
    torch: str = ""
    rerun: str = ""
    changes: list[GraphChange] = field(default_factory=list)  # In an update, those accepted.
    update: CellGraphs | None = None
    old_golden: str = ""  # Its golden, if that has the cell's graphs in format 1.

    @property
    def findings(self) -> list[Finding]:
        return [each for failure in self.failures for each in failure.findings]

    def to_wire(self, root: Path) -> dict[str, Any]:
        data = asdict(self)
        if self.update:
            data["update"] |= {"slot": slot_to_wire(self.update.slot, root), "mode": self.mode}
        return data

    @classmethod
    def from_wire(cls, data: Mapping[str, Any], root: Path) -> CellRecord:
        record = cls(**data)
        record.failures = list(map(Failure.from_dict, data["failures"]))
        record.torch_faults = list(map(Failure.from_dict, data["torch_faults"]))
        record.unchecked = [Unchecked(each["code"], each["sentence"]) for each in data["unchecked"]]
        record.changes = list(map(GraphChange.from_dict, data["changes"]))
        if update := data["update"]:
            slot, mode = slot_from_wire(update["slot"], root), Mode.parse(record.mode)
            version = tuple(update["version"])
            graphs = {stage: sys.intern(text) for stage, text in update["graphs"].items()}
            places = {
                stage: [place and Place(**place) for place in each]
                for stage, each in update["places"].items()
            }
            record.update = CellGraphs(
                slot, mode, version, update["device"], graphs, update["in_format_1"], places
            )
        return record


@dataclass
class CellReport:
    """A record, with what pytest made of the cell."""

    nodeid: str
    record: CellRecord
    outcome: str = "not run"  # A key of OUTCOME_LETTERS.
    text: str = ""  # Why it was skipped, is a known bug, or ended with no verdict.

    def add(self, report: pytest.TestReport) -> None:
        if outcome := _outcome_of(report, self.record):
            self.outcome = outcome
            if isinstance(report.longrepr, tuple):
                self.text = report.longrepr[2]
            elif not self.record.failures:
                crash = getattr(report.longrepr, "reprcrash", None)
                message = crash.message if crash else report.longreprtext
                self.text = getattr(report, "wasxfail", message)

    @property
    def only_changed(self) -> bool:
        return self.outcome == "golden" and bool(self.record.changes)

    @property
    def mode(self) -> Mode:
        return Mode.parse(self.record.mode)

    @property
    def lacks_compiler(self) -> bool:
        return any(each.code == NO_CXX_COMPILER for each in self.record.findings)


def _outcome_of(report: pytest.TestReport, record: CellRecord) -> str | None:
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

"""`Record`: what has become of a cell, a watched graph, an audited op or a fuzzed program."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from harness.goldens.inventory import slot_from_wire, slot_to_wire
from harness.goldens.judging import CellGraphs
from harness.graphs.diff.changes import GraphChange
from harness.graphs.notes import Place
from harness.model.findings import NO_CXX_COMPILER, Failure, Finding
from harness.model.modes import Mode
from harness.model.report import Coverage
from harness.model.unchecked import Unchecked

_R = TypeVar("_R", bound="Record")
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
class Record:
    """One result as plain data, which can go from process to process. Reports are made of these."""

    case: str  # The node id, less the mode.
    mode: str  # Or the way in: WATCH, AUDIT or FUZZ.
    failures: list[Failure] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    torch_faults: list[Failure] = field(default_factory=list)  # Those that do not fail the cell.
    log: str = ""
    ran_on: str = ""  # The device's own name. Empty until the cell has been judged.
    triton: str = ""
    served_by: str = ""  # The mode whose compile it has.
    coverage: Coverage = field(default_factory=Coverage)
    torch: str = ""
    rerun: str = ""
    changes: list[GraphChange] = field(default_factory=list)  # In an update, those accepted.
    update: CellGraphs | None = None
    old_golden: str = ""  # Its golden, if that has the cell's graphs in format 1.

    outcome: str = "not run"  # A key of OUTCOME_LETTERS.
    reason: str = ""  # Why it was skipped, is a known bug, or ended with no verdict.
    nodeid: str = ""  # pytest's, if it is a test.
    key: str = ""  # In a journal, a later record takes the place of one with its key.

    @classmethod
    def of_finding(cls, case: str, mode: str, finding: Finding) -> Record:
        """Makes the record of a fault that belongs to no cell, graph, op or program."""
        failure = Failure.of([finding], mode)
        return Record(case, mode, [failure], outcome=finding.kind, key=repr(failure.identity))

    @property
    def parsed_mode(self) -> Mode:
        return Mode.parse(self.mode)

    @property
    def only_changed(self) -> bool:
        return self.outcome == "golden" and bool(self.changes)

    @property
    def lacks_compiler(self) -> bool:
        return any(each.code == NO_CXX_COMPILER for each in self.findings)

    @property
    def findings(self) -> list[Finding]:
        return [each for failure in self.failures for each in failure.findings]

    def to_wire(self, root: Path = Path()) -> dict[str, Any]:
        data = asdict(self)
        data["coverage"] = list(self.coverage)
        if self.update:
            data["update"] |= {"slot": slot_to_wire(self.update.slot, root), "mode": self.mode}
        return data

    @classmethod
    def from_wire(cls: type[_R], data: Mapping[str, Any], root: Path = Path()) -> _R:
        record = cls(**data)
        record.failures = list(map(Failure.from_dict, data["failures"]))
        record.torch_faults = list(map(Failure.from_dict, data["torch_faults"]))
        record.unchecked = [Unchecked(each["code"], each["sentence"]) for each in data["unchecked"]]
        record.coverage = Coverage(*data["coverage"])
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

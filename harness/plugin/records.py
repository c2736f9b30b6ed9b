"""What workers tell the controller. Plain data, since it crosses xdist's wire."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pytest

from harness.goldens.store import Slot
from harness.goldens.table import Version
from harness.model.modes import Mode
from harness.model.report import Failure, GraphChange, Writes


# A worker may have the project in another folder, so paths travel relative to pytest's root.
def _relative(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _slot_to_wire(slot: Slot, root: Path) -> dict[str, Any]:
    return {**asdict(slot), "file": _relative(Path(slot.file), root)}


def _slot_from_wire(data: Mapping[str, Any], root: Path) -> Slot:
    return Slot(**{**data, "file": str(root / data["file"])})


@dataclass
class CellRecord:
    case: str  # The node id, less the mode.
    mode: str
    failures: list[Failure] = field(default_factory=list)
    log: str = ""
    device: str = "cpu"
    ran_on: str = ""  # The device's own name. Empty until the cell has been judged.
    how: str = ""
    torch: str = ""
    rerun: str = ""
    changes: list[GraphChange] = field(default_factory=list)  # In an update, those accepted.
    writes: list[Writes] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)  # The reasons of known bugs that are gone.
    # Only in an update:
    slot: Slot | None = None
    graphs: dict[str, str] = field(default_factory=dict)  # Empty if they must not be recorded.
    version: Version = (0, 0)

    def to_wire(self, root: Path) -> dict[str, Any]:
        return {**asdict(self), "slot": self.slot and _slot_to_wire(self.slot, root)}

    @classmethod
    def from_wire(cls, data: Mapping[str, Any], root: Path) -> CellRecord:
        record = cls(**data)
        record.failures = list(map(Failure.from_dict, data["failures"]))
        record.changes = list(map(GraphChange.from_dict, data["changes"]))
        record.writes = [Writes(**each) for each in data["writes"]]
        record.slot = data["slot"] and _slot_from_wire(data["slot"], root)
        record.graphs = {stage: sys.intern(text) for stage, text in data["graphs"].items()}
        record.version = data["version"][0], data["version"][1]
        return record


RECORD = pytest.StashKey[CellRecord]()
SHARD_KEY = pytest.StashKey[str]()  # Equal for the cells whose goldens lie in one file.


@dataclass
class Inventory:
    """What collection found, whether or not it then ran."""

    projects: set[Path] = field(default_factory=set)
    modules: dict[Path, list[str]] = field(default_factory=dict)  # Imported, and their cases.
    slots: dict[Slot, list[Mode]] = field(default_factory=dict)
    deselected: bool = False

    def add_module(self, path: Path, project: Path, cases: Iterable[str]) -> None:
        self.projects.add(project)
        self.modules[path] = list(cases)

    def claim(self, slot: Slot, modes: list[Mode]) -> bool:
        """False if another case has the slot."""
        return self.slots.setdefault(slot, modes) is modes

    def to_wire(self, root: Path) -> dict[str, Any]:
        return {
            "projects": [_relative(path, root) for path in self.projects],
            "modules": {_relative(path, root): names for path, names in self.modules.items()},
            "slots": [
                (_slot_to_wire(slot, root), list(map(str, modes)))
                for slot, modes in self.slots.items()
            ],
            "deselected": self.deselected,
        }

    def merge(self, data: Mapping[str, Any], root: Path) -> None:
        self.projects.update(root / path for path in data["projects"])
        self.modules.update((root / path, names) for path, names in data["modules"].items())
        for slot, modes in data["slots"]:
            self.slots[_slot_from_wire(slot, root)] = list(map(Mode.parse, modes))
        self.deselected |= data["deselected"]

"""What workers tell the controller. Plain data, since it crosses xdist's wire."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pytest

from harness.goldens.store import Slot
from harness.goldens.table import Version
from harness.modes import Mode
from harness.report import Failure


@dataclass
class CellRecord:
    case: str  # The node id, less the mode.
    mode: str
    failures: list[Failure] = field(default_factory=list)
    log: str = ""
    device: str = "cpu"
    ran_on: str = ""  # The device's own name. Empty until the cell has been judged.
    how: str = ""
    # Only in an update:
    slot: Slot | None = None
    graphs: dict[str, str] = field(default_factory=dict)  # Empty if they must not be recorded.
    version: Version = (0, 0)

    def to_wire(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_wire(cls, data: Mapping[str, Any]) -> CellRecord:
        record = cls(**data)
        record.failures = list(map(Failure.from_dict, data["failures"]))
        record.slot = Slot(**data["slot"]) if data["slot"] else None
        record.version = data["version"][0], data["version"][1]
        return record


RECORD = pytest.StashKey[CellRecord]()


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

    def to_wire(self) -> dict[str, Any]:
        return {
            "projects": list(map(str, self.projects)),
            "modules": {str(path): names for path, names in self.modules.items()},
            "slots": [(asdict(slot), list(map(str, modes))) for slot, modes in self.slots.items()],
            "deselected": self.deselected,
        }

    def merge(self, data: Mapping[str, Any]) -> None:
        self.projects.update(map(Path, data["projects"]))
        self.modules.update((Path(path), names) for path, names in data["modules"].items())
        for slot, modes in data["slots"]:
            self.slots[Slot(**slot)] = list(map(Mode.parse, modes))
        self.deselected |= data["deselected"]

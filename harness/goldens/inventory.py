"""The goldens that collection has found to be declared, whether or not their cases then ran."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.goldens.store import Slot
from harness.model.modes import Mode


# A worker may have the project in another folder, so paths travel relative to pytest's root.
def _relative(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def slot_to_wire(slot: Slot, root: Path) -> dict[str, Any]:
    return {**asdict(slot), "file": _relative(Path(slot.file), root)}


def slot_from_wire(data: Mapping[str, Any], root: Path) -> Slot:
    return Slot(**{**data, "file": str(root / data["file"])})


@dataclass
class Inventory:
    projects: set[Path] = field(default_factory=set)
    modules: dict[Path, list[str]] = field(default_factory=dict)  # Imported, and their cases.
    slots: dict[Slot, list[Mode]] = field(default_factory=dict)
    deselected: bool = False

    def add_module(self, path: Path, project: Path, cases: Iterable[str]) -> None:
        self.projects.add(project)
        self.modules[path] = list(cases)

    def claim(self, slot: Slot, modes: list[Mode]) -> bool:
        """Gives the slot to a case. Returns False if another has it."""
        return self.slots.setdefault(slot, modes) is modes

    def to_wire(self, root: Path) -> dict[str, Any]:
        return {
            "projects": [_relative(path, root) for path in self.projects],
            "modules": {_relative(path, root): names for path, names in self.modules.items()},
            "slots": [
                (slot_to_wire(slot, root), list(map(str, modes)))
                for slot, modes in self.slots.items()
            ],
            "deselected": self.deselected,
        }

    def merge(self, data: Mapping[str, Any], root: Path) -> None:
        self.projects.update(root / path for path in data["projects"])
        self.modules.update((root / path, names) for path, names in data["modules"].items())
        for slot, modes in data["slots"]:
            self.slots[slot_from_wire(slot, root)] = list(map(Mode.parse, modes))
        self.deselected |= data["deselected"]

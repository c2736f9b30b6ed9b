"""What the processes of one fuzzing run share, as files. Nothing here imports torch."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from harness.system.files import write_atomically

# Failures that became no finding: keys of the tally, and folders among the findings.
UNSHRUNK, UNCONFIRMED = "unshrunk", "unconfirmed"


@dataclass(frozen=True)
class Found:
    """One cause."""

    name: str
    folder: str
    symptom: str
    place: str  # The blamed stage, in words.
    modes: list[str]
    where: str  # Those modes, in words.
    traits: list[str]
    looks_like: list[str]
    statements: int
    seconds: float  # Into the run.
    remark: str = ""


@dataclass(frozen=True)
class Board:
    """Each write is whole or absent, so a process may die at any time."""

    folder: Path

    def publish(self, found: Found) -> None:
        write_atomically(self.folder / f"{found.name}.found", json.dumps(asdict(found)).encode())

    def findings(self) -> list[Found]:
        found = (Found(**json.loads(path.read_bytes())) for path in self.folder.glob("*.found"))
        return sorted(found, key=lambda each: each.seconds)

    def save_tally(self, tally: Counter[str]) -> None:
        write_atomically(self.folder / f"{os.getpid()}.tally", json.dumps(tally).encode())

    def tally(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for path in self.folder.glob("*.tally"):
            total.update(json.loads(path.read_bytes()))
        return total

    def has_failures(self) -> bool:
        tally = self.tally()
        return bool(self.findings() or tally[UNSHRUNK] or tally[UNCONFIRMED])

    def running(self, lane: str) -> Path:
        """Holds the case that the lane is running, in case that kills it."""
        return self.folder / f"{lane}.running"

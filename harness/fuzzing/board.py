"""What the processes of one fuzzing run share, as files. Nothing here imports torch."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness.system.files import write_atomically

# Failures that became no finding: keys of the tally, and folders among the findings.
UNSHRUNK, UNCONFIRMED = "unshrunk", "unconfirmed"
BUG = "bug:"  # Before its name, the tally's key for a known bug that stood in the way.


class Symptom(NamedTuple):
    """How a program goes wrong. It is equal for failures that may have one cause."""

    what: str
    error: str = ""  # An exception's class and its own words, less what varies.

    def __str__(self) -> str:
        return ": ".join(filter(None, self))

    @property
    def has_own_words(self) -> bool:
        return ": " in self.error


@dataclass(frozen=True)
class Cause:
    """What a run reports as one finding."""

    name: str
    folder: str
    symptom: Symptom
    statements: int
    seconds: float  # Into the run.
    place: str = "unknown"  # The blamed stage, in words.
    modes: Sequence[str] = ()
    where: str = "see case.py"  # Those modes, in words.
    traits: Sequence[str] = ()
    looks_like: Sequence[str] = ()
    remark: str = ""


@dataclass(frozen=True)
class Board:
    """A run's clock, tally and findings. Each write is whole, so a process may die at any time."""

    folder: Path
    start: float = field(default_factory=time.time)  # By the wall clock, which all workers share.

    def elapsed(self) -> float:
        return time.time() - self.start

    def publish(self, found: Cause) -> None:
        write_atomically(self.folder / f"{found.name}.found", json.dumps(asdict(found)).encode())

    def findings(self) -> list[Cause]:
        saved = (json.loads(path.read_bytes()) for path in self.folder.glob("*.found"))
        found = (Cause(**{**each, "symptom": Symptom(*each["symptom"])}) for each in saved)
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
        is_idle = tally["ran"] and tally["ran"] == tally["not judged"]
        return bool(self.findings() or tally[UNSHRUNK] or tally[UNCONFIRMED] or is_idle)

    def running(self, worker: str) -> Path:
        """The file for the program that a worker is running, in case that kills it."""
        return self.folder / f"{worker}.running"

"""What the processes of one fuzzing run share. Nothing here imports torch."""

import os
import shlex
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.model.errors import display_path
from harness.results.fuzz_record import FuzzRecord
from harness.results.journal import Journal
from harness.system.files import claim

# Failures that became no finding: keys of the tally, and folders among the findings.
UNSHRUNK, UNCONFIRMED = "unshrunk", "unconfirmed"
BUG = "bug:"  # Before its name, the tally's key for a known bug that stood in the way.


@dataclass(frozen=True)
class Board:
    """A run's clock, and its part of the journal: its tally and its findings."""

    journal: Journal
    name: str = "timed"
    start: float = field(default_factory=time.time)  # By the wall clock, which all workers share.

    def elapsed(self) -> float:
        return time.time() - self.start

    def claim(self, key: str) -> bool:
        """Returns True to the first worker that asks."""
        return claim(self.journal.folder, f"{self.name} {key}")

    def publish(self, found: FuzzRecord) -> None:
        rerun = shlex.join(["pytest", display_path(Path(found.folder, "case.py"))])
        key, outcome = f"{self.name} {found.case}", found.failures[0].kind
        self.journal.add(replace(found, key=key, outcome=outcome, rerun=rerun))

    def findings(self) -> list[FuzzRecord]:
        found = (each for each in self.journal.records(FuzzRecord) if each.run == self.name)
        return sorted(found, key=lambda each: each.seconds)

    def save_tally(self, tally: Counter[str]) -> None:
        self.journal.note(f"tally {self.name}", str(os.getpid()), dict(tally))

    def tally(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for each in self.journal.notes(f"tally {self.name}").values():
            total.update(each)
        return total

    def has_failures(self) -> bool:
        tally = self.tally()
        is_idle = tally["ran"] and tally["ran"] == tally["not judged"]
        return bool(self.findings() or tally[UNSHRUNK] or tally[UNCONFIRMED] or is_idle)

    def running(self, worker: str) -> Path:
        """Returns the file for the program that a worker is running, in case that kills it."""
        return self.journal.folder / f"{worker}.running"

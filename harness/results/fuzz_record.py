"""What fuzzing learns of each cause."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.results.record import Record


class Symptom(NamedTuple):
    """How a program goes wrong. It is equal for failures that may have one cause."""

    what: str
    error: str = ""  # An exception's class and its own words, less what varies.

    def __str__(self) -> str:
        return ": ".join(filter(None, self))

    @property
    def has_own_words(self) -> bool:
        return ": " in self.error


@dataclass(kw_only=True)
class FuzzRecord(Record):
    """What a run reports as one finding. `case` is the name of its cause."""

    run: str  # The name of its `Board`.
    folder: str
    symptom: Symptom
    statements: int
    seconds: float  # Into the run.
    place: str = "unknown"  # The blamed stage, in words.
    modes: Sequence[str] = ()
    where: str = "see case.py"  # Those modes, in words.
    traits: Sequence[str] = ()
    looks_like: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.symptom = Symptom(*self.symptom)  # JSON has made a list of it.

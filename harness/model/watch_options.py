"""What a watch is told."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, dataclass

VARIABLE = "TORCH_OP_HARNESS_WATCH"  # Carries the options to child processes.
GOLDEN_FOLDER = "@watch"  # Under `goldens/`. No module of cases can have this name.
COPIES_PER_CHECK = 4  # Of a call's memory: as it was, the twin's, and what each side leaves.


@dataclass(frozen=True)
class WatchOptions:
    folder: str = ""  # That of the journal.
    reproducers: str = ""
    calls: int | None = 3  # How many first calls of each graph are checked. None means all.
    layouts: int | None = None  # And how many later ones with new sizes, strides or aliasing.
    memory: int = 8192  # In MiB.
    blame: bool = True
    goldens: bool = False
    baseline: str = ""  # The file of the findings that are accepted.
    accepts_all: bool = False  # As when that file is written.
    has_intervals: bool = True  # Whether the 8th call is checked too, the 16th, and so on.

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> WatchOptions:
        return cls(**json.loads(text))


def number_or_all(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor 'all'")
    return None if text == "all" else int(text)

"""What a watch is told, and what it learns of each graph."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.model.findings import Failure
from harness.model.unchecked import Unchecked

WATCH = "watch"  # The mode of a watched graph, in reports and goldens.
VARIABLE = "TORCH_OP_HARNESS_WATCH"  # Carries the options to child processes.
GOLDEN_FOLDER = "@watch"  # Under `goldens/`. No module of cases can have this name.
COPIES_PER_CHECK = 4  # Of a call's memory: as it was, the twin's, and what each side leaves.


@dataclass(frozen=True)
class WatchOptions:
    folder: str = ""  # Where each process keeps its journal.
    reproducers: str = ""
    calls: int | None = 3  # How many first calls of each graph are checked. None means all.
    layouts: int | None = None  # And how many later ones with new sizes, strides or aliasing.
    memory: int = 8192  # In MiB.
    blame: bool = True
    goldens: bool = False

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> WatchOptions:
        return cls(**json.loads(text))


def number_or_all(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor 'all'")
    return None if text == "all" else int(text)


@dataclass
class GraphRecord:
    """One graph that Dynamo has handed to a backend."""

    key: str  # Unique in the run.
    function: str
    place: str  # The function's file and line.
    compile_id: str
    test: str  # The one that was running, if any.
    process: str  # Such as "rank 1"; empty for an ordinary one.
    torch: str
    recompile_reason: str = ""
    device: str = "cpu"
    calls: int = 0
    checked: int = 0
    backward_passes: int = 0  # Those that were checked.
    failures: list[Failure] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    copies: dict[str, int] = field(default_factory=dict)  # In bytes, by op and argument.

    @property
    def title(self) -> str:
        return f"{self.function} ({self.place})"

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> GraphRecord:
        record = cls(**data)
        record.failures = list(map(Failure.from_dict, data["failures"]))
        record.unchecked = [Unchecked(each["code"], each["sentence"]) for each in data["unchecked"]]
        return record

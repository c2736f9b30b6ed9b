"""`Journal`: the one file to which all processes of a run add their results, as they come."""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from harness.model.findings import Finding
from harness.results.record import Record

_R = TypeVar("_R", bound=Record)
# sitecustomize.py knows these names too, and the form of a line.
_FILE = "journal.jsonl"
_INTACT = "intact"  # A writer that fails removes this file, which takes no room on a full disk.


class Journal:
    """Each line is a topic, a key and a value. The last line with a topic and key stands."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._topics: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._read_up_to, self._is_torn = 0, False

    @classmethod
    def create(cls, folder: Path) -> Journal:
        for name in (_FILE, _INTACT):
            (folder / name).touch()
        return cls(folder)

    def add(self, record: Record) -> None:
        self.note(type(record).__name__, record.key or record.case, record.to_wire())

    def note(self, topic: str, key: str, value: object) -> None:
        """Adds what is no record, such as a count."""
        self.add_lines(json.dumps([topic, key, value]) + "\n")

    def add_lines(self, text: str) -> None:
        try:
            # One write to a file in append mode is not mixed with another process's.
            descriptor = os.open(self.folder / _FILE, os.O_WRONLY | os.O_APPEND)
            with os.fdopen(descriptor, "wb", buffering=0) as file:
                if file.write(text.encode("ascii")) < len(text):
                    raise OSError("there is room for only a part of it")
        except FileNotFoundError:  # This process has outlived the run.
            pass
        except OSError as error:
            self.mark_loss()
            with suppress(OSError):
                print(f"torch-op-harness: a result is lost: {error}", file=sys.stderr)

    def mark_loss(self) -> None:
        with suppress(OSError):
            (self.folder / _INTACT).unlink()

    def text(self) -> str:
        return (self.folder / _FILE).read_text("ascii")

    def notes(self, topic: str) -> dict[str, Any]:
        """Returns the values by key, as they are now."""
        self._catch_up()
        return dict(self._topics[topic])

    def records(self, kind: type[_R]) -> list[_R]:
        return [kind.from_wire(each) for each in self.notes(kind.__name__).values()]

    def _catch_up(self) -> bool:
        """Reads the lines that are new. Returns whether that leaves nothing half written."""
        with suppress(FileNotFoundError), (self.folder / _FILE).open("rb") as file:
            file.seek(self._read_up_to)
            for line in file:
                if not line.endswith(b"\n"):
                    return False
                self._read_up_to += len(line)
                try:
                    topic, key, value = json.loads(line)
                except ValueError:
                    self._is_torn = True
                else:
                    self._topics[topic][key] = value
            return True
        return False

    def is_whole(self) -> bool:
        """Returns whether it has all that was added. Ask once the writers have ended."""
        return self._catch_up() and not self._is_torn and (self.folder / _INTACT).exists()

    def problems(self, mode: str) -> list[Record]:
        """Returns that way in's plain records, and one for a loss of results if there was any."""
        found = [each for each in self.records(Record) if each.mode == mode]
        if not self.is_whole():
            headline = "Results were lost, so this run is no pass"
            advice = (
                f"A process could not write to {self.folder}. See that it has room, or set TMPDIR."
            )
            lost = Finding("crash", "lost_results", headline, [advice], at_fault="setup")
            found.append(Record.of_finding("the journal", mode, lost))
        return found

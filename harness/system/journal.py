"""How the processes of a watched run meet: each appends lines of JSON to a file of its own."""

import json
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, folder: str) -> None:
        self._stem = Path(folder, uuid.uuid4().hex)

    def add(self, entry: Mapping[str, object]) -> None:
        try:
            with Path(f"{self._stem}-{os.getpid()}.jsonl").open("a", encoding="ascii") as file:
                file.write(json.dumps(entry) + "\n")
        except FileNotFoundError:  # This process has outlived the run.
            pass
        except OSError as error:
            print(f"harness watch: a result is lost: {error}", file=sys.stderr)


def read_journals(folder: Path) -> Iterator[dict[str, Any]]:
    for file in sorted(folder.glob("*.jsonl")):
        with file.open(encoding="ascii") as lines:
            for line in lines:
                with suppress(ValueError):  # The process was killed as it wrote.
                    yield json.loads(line)

"""The goldens of watched tests and scripts, which have no case."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from harness.goldens.judging import MISSING, UNREADABLE, CellGraphs, GoldenVerdict, judge_golden
from harness.goldens.paths import SUFFIX, file_stems
from harness.goldens.store import Slot
from harness.graphs.compilation import Compilation, Printout
from harness.graphs.parse import UnreadableGraphError
from harness.model.findings import Failure, Finding
from harness.model.modes import WATCH, Mode
from harness.model.watch_options import GOLDEN_FOLDER


def golden_file(project: Path, name: str, siblings: Sequence[str] = ()) -> Path:
    """For a script's path or a test's id. `siblings` are the ids that must not get the same."""
    module, _, test = name.partition("::")
    folders = [
        file_stems([each])[0] for each in re.split(r"[/\\]", module.removesuffix(".py")) if each
    ]
    if test:
        alike = [
            x.partition("::")[2] for x in siblings if x != name and x.casefold() == name.casefold()
        ]
        folders.append(file_stems([test, *alike])[0])
    if not folders:
        raise ValueError(f"{name!r} has nothing in it that could name a file")
    *parents, stem = folders
    return project.joinpath("goldens", GOLDEN_FOLDER, *parents, stem + SUFFIX)


def judge_recordings(
    recordings: Sequence[Sequence[Mapping[str, Any]]],
    file: Path,
    failures: Sequence[Failure],
    is_update: bool,
) -> GoldenVerdict | None:
    """Takes what each process has compiled. Returns None if there is nothing to judge."""
    slot = Slot(str(file))
    if not recordings:
        headline = (
            f"Nothing is compiled any more for the golden {slot}. If that is right, delete it."
        )
        return GoldenVerdict([Finding("golden", MISSING, headline)]) if file.exists() else None
    device = max(each["device"] for recording in recordings for each in recording)
    by_text = {}
    try:
        # Processes end in any order, and ranks mostly compile the same.
        for recording in recordings:
            compilations = [Compilation.from_dict(each["graphs"]) for each in recording]
            by_text[str(Printout(compilations, device=device).texts())] = compilations
    except UnreadableGraphError as error:
        headline = f"The harness cannot read a graph for the golden {slot}: {error}"
        return GoldenVerdict([Finding("golden", UNREADABLE, headline)])
    printout = Printout([x for text in sorted(by_text) for x in by_text[text]], device=device)
    version = Version(recordings[0][0]["torch"])
    cell = CellGraphs(slot, Mode(WATCH), (version.major, version.minor), device, printout.texts())
    return judge_golden(cell, printout, failures, [], is_update, lambda _: False)

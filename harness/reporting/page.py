"""Renders the data of `--harness-report` as one page that needs no other file."""

import base64
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from harness.graphs.diff.rows import marked, side_by_side
from harness.model.modes import Mode, columns_for, describe
from harness.model.report import VARIANTS_HEADING, count
from harness.model.unchecked import CAUSES
from harness.reporting.data import edit_places, torch_faults
from harness.reporting.depth_chart import depth_chart
from harness.reporting.watch_lines import summary_lines
from harness.results.record import FINE_OUTCOMES, OUTCOME_LETTERS

_Data = Mapping[str, Any]


def render(data: _Data) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count=count, runs=_runs, chart=depth_chart)
    environment.globals.update(side_by_side=side_by_side, marked=marked, edit_places=edit_places)
    assets = resources.files("harness.reporting") / "templates"
    style, script = ((assets / name).read_text("utf-8") for name in ("page.css", "page.js"))
    details: dict[str, int] = {}  # The modes of a case often fail alike.
    cells = {(cell["case"], cell["mode"]): _with_detail(cell, details) for cell in data["cells"]}
    groups = [_with_cases(group, number, cells) for number, group in enumerate(data["groups"], 1)]
    return environment.get_template("page.html").render(
        run=data,
        groups=groups,
        cells=cells,
        tables=_tables(cells),
        details=list(map(json.loads, details)),
        outcomes=Counter(cell["outcome"] for cell in data["cells"]),
        gaps=_gaps(data),
        torch_faults=list(torch_faults(data)),
        variants_heading=VARIANTS_HEADING,
        watched=list(summary_lines(data["watch"])) if "watch" in data else [],
        letters=OUTCOME_LETTERS,
        fine=FINE_OUTCOMES,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _gaps(data: _Data) -> list[tuple[str, int, list[tuple[str, str]]]]:
    """For each cause of something unchecked: its title, its cells, and each case's sentences."""
    said: dict[str, dict[tuple[str, str], None]] = {}
    for cell in data["cells"]:
        for each in cell.get("unchecked", ()):
            said.setdefault(each["code"], {})[cell["case"], each["sentence"]] = None
    return [
        (CAUSES[code], cells, list(said[code])) for code, cells in data.get("unchecked", {}).items()
    ]


def _with_detail(cell: _Data, details: dict[str, int]) -> dict[str, Any]:
    # A changed graph is shown side by side, in place of its message.
    failures = [each for each in cell["failures"] if each["kind"] != "golden" or not cell["diffs"]]
    detail = {key: cell[key] for key in ("reason", "diffs", "writes", "depths")}
    detail["failures"] = [(each["kind"], each["message"]) for each in failures]
    outcome = "accepted" if cell["outcome"] == "passed" and cell["diffs"] else cell["outcome"]
    number = details.setdefault(json.dumps(detail), len(details))
    return {**cell, "outcome": outcome, "detail": number, "groups": []}


def _with_cases(group: _Data, number: int, cells: Mapping[Any, _Data]) -> dict[str, Any]:
    modes: dict[str, set[Mode]] = {}
    for member in group["members"]:
        modes.setdefault(member["case"], set()).add(Mode.parse(member["mode"]))
        cells[member["case"], member["mode"]]["groups"].append(number)
    cases = {}
    for case, chosen in modes.items():
        among = [mode for mode in columns_for(chosen) if (case, str(mode)) in cells]
        cases[case] = describe(chosen, among)
    return {**group, "cases": cases}


def _tables(cells: Mapping[Any, _Data]) -> list[dict[str, Any]]:
    """A grid for each set of runners, with the failing cases first."""
    modes: dict[str, set[Mode]] = {}
    failing = set()
    for (case, mode), cell in cells.items():
        modes.setdefault(case, set()).add(Mode.parse(mode))
        failing |= set() if cell["outcome"] in FINE_OUTCOMES else {case}
    cases: dict[tuple[Mode, ...], list[str]] = {}
    for case in sorted(modes, key=lambda case: (case not in failing, case)):
        cases.setdefault(columns_for(modes[case]), []).append(case)
    return [
        {"heading": _heading(columns), "modes": list(map(str, columns)), "cases": names}
        for columns, names in cases.items()
    ]


def _heading(columns: Sequence[Mode]) -> list[list[tuple[str, int]]]:
    """A row for each word of a mode, in which each word has the number of its columns."""
    rows = ([mode[:length] for mode in columns] for length in range(1, len(columns[0]) + 1))
    return [[(key[-1], len(list(same))) for key, same in itertools.groupby(row)] for row in rows]


def _runs(flags: str) -> Iterator[tuple[int, int]]:
    """The start and the length of each run of ones."""
    start = 0
    for flag, members in itertools.groupby(flags):
        length = len(list(members))
        if flag == "1":
            yield start, length
        start += length

"""The end of a run: each failure once, and the grid."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest
from packaging.version import Version

from harness.model.limits import NEWEST_TESTED_TORCH
from harness.model.modes import AXES, Mode, backends_of, describe
from harness.model.report import (
    FINE_OUTCOMES,
    INTERPRETED,
    NO_COMPILER,
    OUTCOME_LETTERS,
    REPLAYED,
    count,
)
from harness.plugin.records import CellRecord
from harness.reporting.groups import Group

_ROWS_OF_CHANGES = 8
_DIFF_COLOURS = {"  +": "green", "  -": "red", "  @@": "cyan"}


@dataclass
class Cell:
    nodeid: str
    record: CellRecord
    outcome: str = "not run"  # A key of OUTCOME_LETTERS.
    text: str = ""  # Why it was skipped, is a known bug, or ended with no verdict.

    def add(self, report: pytest.TestReport) -> None:
        if outcome := _outcome_of(report, self.record):
            self.outcome = outcome
            if isinstance(report.longrepr, tuple):
                self.text = report.longrepr[2]
            elif not self.record.failures:
                crash = getattr(report.longrepr, "reprcrash", None)
                message = crash.message if crash else report.longreprtext
                self.text = getattr(report, "wasxfail", message)

    @property
    def only_changed(self) -> bool:
        return self.outcome == "golden" and bool(self.record.changes)

    @property
    def mode(self) -> Mode:
        return Mode.parse(self.record.mode)

    @property
    def lacks_compiler(self) -> bool:
        return any(failure.message == NO_COMPILER for failure in self.record.failures)


def _outcome_of(report: pytest.TestReport, record: CellRecord) -> str | None:
    """None for a set-up or teardown that went well."""
    if report.failed:
        if report.when == "call" and record.failures:
            return record.failures[0].kind
        # xdist reports the death of a worker in a phase of its own.
        return "error" if report.when in ("setup", "call", "teardown") else "crash"
    if report.skipped:
        return "known bug" if hasattr(report, "wasxfail") else "skipped"
    if report.when != "call":
        return None
    return "replayed" if record.how == REPLAYED else "passed"


@dataclass
class _Explanation:
    """A failure's text. It gets its colours here, so that JUnit XML has none."""

    text: str
    reprcrash: object

    def __str__(self) -> str:
        return self.text

    def toterminal(self, writer: Any) -> None:
        for line in self.text.splitlines():
            markup = {name: True for start, name in _DIFF_COLOURS.items() if line.startswith(start)}
            writer.line(line, bold=line.startswith("["), **markup)


def each_failure_once(
    reports: Sequence[Any], cells: Mapping[str, Cell], causes: Sequence[Group]
) -> list[Any]:
    """One report for the cells that fail, or change, alike. Other tests' stay as they are."""
    groups_of = collections.defaultdict(list)
    for number, cause in enumerate(causes):
        for member in cause.members:
            groups_of[member.case, member.mode].append(number)
    groups: dict[object, list[Any]] = {}
    for report in reports:
        cell = cells.get(report.nodeid)
        key: object = id(report)
        if cell and cell.lacks_compiler:
            key = NO_COMPILER
        elif cell and cell.only_changed and report.when == "call":
            key = frozenset(groups_of[cell.record.case, cell.record.mode])
        elif cell and cell.record.failures and report.when == "call":
            # However a broken contract shows in each mode, it is read once.
            failures = cell.record.failures
            telling = failures[:1] if failures[0].kind == "contract" else failures
            key = cell.record.case, tuple(failure.likeness for failure in telling)
        groups.setdefault(key, []).append(report)
    return [
        group[0] if isinstance(key, int) else _stand_in(group, cells)
        for key, group in groups.items()
    ]


def _stand_in(group: list[Any], cells: Mapping[str, Cell]) -> Any:
    cases = {cells[each.nodeid].record.case for each in group}
    shown = min(cases)
    first = [each for each in group if cells[each.nodeid].record.case == shown]
    report = copy.copy(min(first, key=lambda each: cells[each.nodeid].mode.rank))
    cell = cells[report.nodeid]
    text = str(report.longrepr)
    if cell.lacks_compiler:
        text = f"{NO_COMPILER}\n{count(len(group), 'cell')} could not run."
    elif len(cases) > 1:
        text += f"\n{len(group)} cells of {len(cases)} cases change alike."
    elif len(group) > 1:
        modes = [cells[each.nodeid].mode for each in group]
        ran = [each.mode for each in cells.values() if each.record.case == cell.record.case]
        text += f"\n{len(group)} modes fail alike: {describe(modes, ran)}"
    report.longrepr = _Explanation(text, getattr(report.longrepr, "reprcrash", None))
    return report


def what_ran(cells: Mapping[str, Cell]) -> list[str]:
    """So that a run on the CPU is never taken for one on a GPU."""
    records = [cell.record for cell in cells.values() if cell.record.ran_on]
    places = collections.Counter(record.ran_on for record in records)
    lines = [f"{count(number, 'cell')} ran on {place}." for place, number in places.items()]
    lines += [
        f"torch {version} is newer than any that this release was tested with."
        for version in sorted({record.torch for record in records})
        if Version(version).release[:2] > NEWEST_TESTED_TORCH
    ]
    ways = collections.Counter(record.how for record in records)
    if ways[INTERPRETED]:
        lines.append(f"In {ways[INTERPRETED]}, Triton kernels ran under Triton's interpreter.")
    if ways[REPLAYED]:
        lines.append(
            f"In {ways[REPLAYED]}, the post-grad graph was replayed, and Inductor made no code."
        )
    return lines


def grid(cells: Mapping[str, Cell]) -> list[str]:
    """A row for each failing case, a column for each mode."""
    rows: dict[str, dict[Mode, str]] = {}
    for cell in cells.values():
        if not cell.lacks_compiler and cell.outcome != "not run":
            rows.setdefault(cell.record.case, {})[cell.mode] = cell.outcome
    failing = {
        case: row for case, row in sorted(rows.items()) if set(row.values()) - set(FINE_OUTCOMES)
    }
    # After an upgrade these may be hundreds, and the groups say more.
    worse = {cell.record.case for cell in cells.values() if _is_worse_than_a_change(cell)}
    if len(failing) - len(worse) > _ROWS_OF_CHANGES:
        failing = {case: row for case, row in failing.items() if case in worse}
    if not failing:
        return []
    tables: dict[tuple[str, ...], list[str]] = {}
    for case, row in failing.items():
        columns = backends_of(row)
        tables.setdefault(columns, _heading(columns)).extend(_row(case, row, columns))
    used = {outcome for row in failing.values() for outcome in row.values()} | {"not run"}
    legend = "  ".join(
        f"{letter} {name}" for name, letter in OUTCOME_LETTERS.items() if name in used
    )
    return [*itertools.chain(*tables.values()), f"{legend}  (d default, i inference)"]


def _is_worse_than_a_change(cell: Cell) -> bool:
    return cell.outcome not in (*FINE_OUTCOMES, "not run") and not cell.only_changed


def _heading(backends: Sequence[str]) -> list[str]:
    repeated = ["static    dynamic", "v1   v2   v1   v2", "d i  d i  d i  d i"]
    lines = [[name[:20] for name in backends], *([text] * len(backends) for text in repeated)]
    return ["".join(f"{text:21}" for text in line).rstrip() for line in lines]


def _row(case: str, row: Mapping[Mode, str], backends: Sequence[str]) -> Iterator[str]:
    blocks = []
    for backend in backends:
        pairs = [
            " ".join(
                OUTCOME_LETTERS[row.get(Mode(backend, *words, grad), "not run")] for grad in AXES[2]
            )
            for words in itertools.product(*AXES[:2])
        ]
        blocks.append(f"{'  '.join(pairs):21}")
    failed = [mode for mode, outcome in row.items() if outcome not in FINE_OUTCOMES]
    yield f"{''.join(blocks)}{case}: {describe(failed, row)}"

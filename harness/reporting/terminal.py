"""The end of a run: each failure once, and what ran."""

import collections
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from harness.model.findings import EAGER_KINDS, NO_CXX_COMPILER
from harness.model.limits import NEWEST_TESTED_TORCH
from harness.model.modes import describe
from harness.model.report import INTERPRETED, REPLAYED, Coverage, count
from harness.model.unchecked import CAUSES, count_by_cause
from harness.reporting.groups import Group
from harness.results.record import Record

_DIFF_COLOURS = {"  +": "green", "  -": "red", "  @@": "cyan"}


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
    reports: Sequence[Any], cells: Mapping[str, Record], causes: Sequence[Group]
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
            key = NO_CXX_COMPILER
        elif cell and cell.only_changed and report.when == "call":
            key = frozenset(groups_of[cell.case, cell.mode])
        elif cell and cell.failures and report.when == "call":
            # However a broken contract shows in each mode, it is read once.
            failures = cell.failures
            telling = failures[:1] if failures[0].kind in EAGER_KINDS else failures
            key = cell.case, tuple(failure.identity for failure in telling)
        groups.setdefault(key, []).append(report)
    shown = [x[0] if isinstance(key, int) else _stand_in(x, cells) for key, x in groups.items()]

    # Cells run in the order that shares most, and are read in the order of the grid.
    cases = [cells[x.nodeid].case if x.nodeid in cells else x.nodeid for x in shown]
    first = {case: at for at, case in reversed(list(enumerate(cases)))}
    ranks = [cells[x.nodeid].parsed_mode.rank if x.nodeid in cells else ("", []) for x in shown]
    order = sorted(range(len(shown)), key=lambda at: (first[cases[at]], ranks[at]))
    return [shown[at] for at in order]


def _stand_in(group: list[Any], cells: Mapping[str, Record]) -> Any:
    cases = {cells[each.nodeid].case for each in group}
    shown = min(cases)
    first = [each for each in group if cells[each.nodeid].case == shown]
    report = copy.copy(min(first, key=lambda each: cells[each.nodeid].parsed_mode.rank))
    cell = cells[report.nodeid]
    text = str(report.longrepr)
    if cell.lacks_compiler:
        text = f"{cell.failures[-1].message}\n{count(len(group), 'cell')} could not run."
    elif len(cases) > 1:
        text += f"\n{len(group)} cells of {len(cases)} cases change alike."
    elif len(group) > 1:
        modes = [cells[each.nodeid].parsed_mode for each in group]
        ran = [each.parsed_mode for each in cells.values() if each.case == cell.case]
        text += f"\n{len(group)} modes fail alike: {describe(modes, ran)}"
    report.longrepr = _Explanation(text, getattr(report.longrepr, "reprcrash", None))
    return report


def not_checked(cells: Mapping[str, Record], whole: bool) -> Iterator[str]:
    """Each cause with its number of cells, and one example or with `whole` all."""
    records = sorted(cells.values(), key=lambda record: record.case)
    for code, number in count_by_cause(record.unchecked for record in records).items():
        said = {(r.case, str(x)): None for r in records for x in r.unchecked if x.code == code}
        cases = count(len({case for case, _ in said}), "case")
        yield f"{CAUSES[code]}: {count(number, 'cell')} of {cases}"
        yield from (f"  {case}: {text}" for case, text in list(said)[: None if whole else 1])
        if len(said) > 1 and not whole:
            yield f"  and {len(said) - 1} more; -v lists them"


def torch_faults(cells: Mapping[str, Record], whole: bool) -> Iterator[str]:
    """What the varied calls of each case have shown: in a line, or with `whole` in full."""
    seen = set()
    for cell in sorted(cells.values(), key=lambda cell: (cell.case, cell.parsed_mode.rank)):
        new = [each for each in cell.torch_faults if (cell.case, each.identity) not in seen]
        seen |= {(cell.case, each.identity) for each in new}
        for each in new:
            known = ", ".join(each.blame.looks_like if each.blame else ())
            brief = each.findings[0].headline.partition("\n")[0] + (
                f"; looks like {known}" if known else ""
            )
            yield f"{cell.nodeid}: {each if whole else brief}"
    if seen:
        yield "No cell fails for these. -v shows them whole, and --harness-strict fails on them."


def what_ran(cells: Mapping[str, Record]) -> list[str]:
    """Where and how the cells ran, so that a run on the CPU is never taken for one on a GPU."""
    records = [cell for cell in cells.values() if cell.ran_on]
    places = collections.Counter(record.ran_on for record in records)
    lines = [f"{count(number, 'cell')} ran on {place}." for place, number in places.items()]
    lines += [
        f"torch {version} is newer than any that this release was tested with."
        for version in sorted({record.torch for record in records})
        if Version(version).release[:2] > NEWEST_TESTED_TORCH
    ]
    if (coverage := Coverage.total(record.coverage for record in records)).checkpoints:
        lines.append(str(coverage))
    if served := sum(bool(record.served_by) for record in records):
        lines.append(
            f"In {served}, v1 reused the compile of v2, which met no op that tells them apart."
        )
    ways = collections.Counter(record.triton for record in records)
    if ways[INTERPRETED]:
        lines.append(f"In {ways[INTERPRETED]}, Triton kernels ran under Triton's interpreter.")
    if ways[REPLAYED]:
        lines.append(
            f"In {ways[REPLAYED]}, the post-grad graph was replayed, and Inductor made no code."
        )
    return lines

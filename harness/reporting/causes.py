"""A run's failures and changed graphs as groups."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from harness.model.report import NO_COMPILER, WRONG_KINDS, Failure
from harness.reporting import groups
from harness.reporting.groups import Group, Member
from harness.reporting.terminal import Cell

_Cause = tuple[str, str, str]  # The severity, the title, and what this cell says.


def group_cells(cells: Iterable[Cell]) -> list[Group]:
    changed = []
    failed: defaultdict[tuple[str, str], list[Member]] = defaultdict(list)
    for cell in cells:
        record = cell.record
        changed += [Member(record.case, record.mode, change) for change in record.changes]
        for severity, title, text in _causes(cell):
            failed[severity, title].append(Member(record.case, record.mode, text=text))
    others = [Group(severity, [title], members) for (severity, title), members in failed.items()]
    return groups.worst_first([*others, *groups.group_changes(changed)])


def _causes(cell: Cell) -> Iterator[_Cause]:
    record = cell.record
    if cell.outcome in ("crash", "error") and not record.failures:
        what = "the worker died" if cell.outcome == "crash" else "the cell did not finish"
        yield groups.WRONG, what, cell.text
    if wrong := [each for each in record.failures if each.kind in WRONG_KINDS]:
        yield groups.WRONG, _title_of_wrong(wrong), "\n".join(map(str, wrong))
    for failure in record.failures:
        if failure.kind == "contract":
            op = re.match(r"\S+::\S+", failure.message)
            yield groups.WRONG, f"{op[0]} breaks its contract" if op else _headline(failure), ""
        elif failure.kind == "expectation" and record.fixed:
            yield groups.FIXED, f"a known bug is gone: {'; '.join(record.fixed)}", _details(failure)
        elif failure.kind == "expectation":
            # How often an op is called instead differs from case to case.
            title = re.sub(r"^(\w+\(.*?\)):.*", r"\1 does not hold", _headline(failure))
            yield groups.EXPECTATION, title, failure.message
        elif failure.kind == "golden" and not record.changes:
            yield (*_cause_of_golden(failure), failure.message)


def _title_of_wrong(failures: list[Failure]) -> str:
    first = failures[0]
    if first.message == NO_COMPILER:
        return "there is no C++ compiler"
    if first.kind == "crash":
        title = _headline(first)
    else:
        title = f"wrong {' and '.join(each.kind for each in failures)}"
    if blame := first.blame:
        title += f", first in {blame.culprit or blame.stage}"
        title += f" (looks like {', '.join(blame.looks_like)})" if blame.looks_like else ""
    return title


def _cause_of_golden(failure: Failure) -> tuple[str, str]:
    if failure.message.startswith("In the golden"):
        return groups.COST, "lost fusion: a pass or backend does less, which is not accepted"
    if failure.message.startswith("Cannot read"):
        return groups.CHANGE, "a golden cannot be read"
    return groups.CHANGE, "no golden is recorded"


def _headline(failure: Failure) -> str:
    return failure.message.partition("\n")[0]


def _details(failure: Failure) -> str:
    return failure.message.partition("\n")[2].strip()

"""A run's failures and changed graphs as groups."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from harness.goldens.judging import LOST_EDIT, MISSING, UNREADABLE
from harness.model.findings import BUG_IS_GONE, NO_CXX_COMPILER, WRONG_KINDS, Failure
from harness.model.unchecked import CAUSES
from harness.reporting import groups
from harness.reporting.groups import Group, Member
from harness.results.record import Record

_Cause = tuple[str, str, str]  # The severity, the title, and what this cell says.
_OF_GOLDENS = {
    LOST_EDIT: (groups.COST, "lost fusion: a pass or backend does less, which is not accepted"),
    UNREADABLE: (groups.CHANGE, "a golden cannot be read"),
    MISSING: (groups.CHANGE, "no golden is recorded"),
}


def group_cells(cells: Iterable[Record]) -> list[Group]:
    changed = []
    failed: defaultdict[tuple[str, str], list[Member]] = defaultdict(list)
    for cell in cells:
        changed += [Member(cell.case, cell.mode, change) for change in cell.changes]
        for severity, title, text in _causes(cell):
            failed[severity, title].append(Member(cell.case, cell.mode, text=text))
    others = [Group(severity, [title], members) for (severity, title), members in failed.items()]
    return groups.worst_first([*others, *groups.group_changes(changed)])


def _causes(cell: Record) -> Iterator[_Cause]:
    if cell.outcome in ("crash", "error") and not cell.failures:
        what = "the worker died" if cell.outcome == "crash" else "the cell did not finish"
        yield groups.WRONG, what, cell.reason
    if wrong := [each for each in cell.failures if each.kind in WRONG_KINDS]:
        yield groups.WRONG, _title_of_wrong(wrong), "\n".join(map(str, wrong))
    for failure in cell.failures:
        first = failure.findings[0]
        if failure.kind == "contract":
            yield groups.WRONG, f"{first.op} breaks its contract", ""
        elif failure.kind == "reference":
            yield groups.WRONG, "eager does not agree with the reference", failure.message
        elif first.code == BUG_IS_GONE:
            reasons = "; ".join(each.observed for each in failure.findings)
            yield groups.FIXED, f"a known bug is gone: {reasons}", "\n".join(first.details)
        elif failure.kind == "expectation":
            title = f"{first.subject} does not hold" if first.subject else first.headline
            yield groups.EXPECTATION, title, failure.message
        elif failure.kind == "unchecked":
            for code in dict.fromkeys(each.code for each in failure.findings):
                yield groups.EXPECTATION, f"not checked: {CAUSES[code]}", failure.message
        elif failure.kind == "golden" and not cell.changes:
            yield (*_OF_GOLDENS[first.code], failure.message)


def _title_of_wrong(failures: list[Failure]) -> str:
    first = failures[0]
    if first.findings[0].code == NO_CXX_COMPILER:
        return "there is no C++ compiler"
    if first.kind == "crash":
        title = first.findings[0].headline.partition("\n")[0]
    else:
        title = f"wrong {' and '.join(each.kind for each in failures)}"
    if blame := first.blame:
        title += f", first in {blame.culprit or blame.stage}"
        title += f" (looks like {', '.join(blame.looks_like)})" if blame.looks_like else ""
    return title

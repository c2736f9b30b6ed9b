"""Groups as lines for a terminal."""

import itertools
from collections.abc import Iterator, Sequence

from harness.graphs.diff.places import place_lines
from harness.graphs.diff.rows import CHANGED, side_by_side, unified
from harness.model.report import count
from harness.reporting.groups import Group, Member, telling_edits

_FEW_GROUPS = 4
SIGN_COLOURS = {"+": "green", "-": "red"}
_INDENT = " " * 5


def extent(group: Group, unit: str = "case") -> str:
    """The size of a group, as in "41 graphs in 12 cases"."""
    what = count(len(group.members), "graph" if group.members[0].change else "cell")
    cases = group.cases
    return f"{what} in {count(len(cases), unit)}" if unit else what


def place(member: Member) -> str:
    cell = f"{member.case} [{member.mode}]" if member.mode else member.case
    return f"{cell}, {member.change.stage}" if member.change else cell


def group_lines(
    groups: Sequence[Group], width: int, whole: bool = False, unit: str = "case"
) -> Iterator[tuple[str, str]]:
    """Each line with its colour, if any. `whole` cuts no example short."""
    room = 4 if len(groups) <= _FEW_GROUPS else 2
    for number, group in enumerate(groups, 1):
        first, *others = [group.title] if len(group.title) <= 100 else group.causes
        yield f"{number:>2}. [{group.severity}] {first}: {extent(group, unit)}", "bold"
        yield from ((f"{_INDENT}and {cause}", "") for cause in others)
        shown = len(group.also) if whole or len(group.also) == 2 else max(group.costly_also, 1)
        yield from ((f"{_INDENT}also {edit}", "") for edit in group.also[:shown])
        if rest := group.also[shown:]:
            yield f"{_INDENT}and {count(len(rest), 'other edit')}; -v lists all", ""
        example = group.example
        yield f"{_INDENT}e.g. {place(example)}", ""
        edits = telling_edits(example) if example.change else ()
        places = (each for edit in edits for each in edit.places)
        yield from ((_INDENT + line, "") for line in place_lines(places, None if whole else 2))
        for line in _example(example, None if whole else room):
            cut = line if whole or len(line) <= width - 5 else f"{line[: max(width - 8, 40)]}..."
            yield _INDENT + cut, SIGN_COLOURS.get(line[:1], "") if example.change else ""


def _example(member: Member, room: int | None) -> list[str]:
    if not (change := member.change):
        return member.text.splitlines()[: None if room is None else 1]
    if room is None:
        return list(unified(side_by_side(change.before, change.after)))
    rows = side_by_side(change.before, change.after, 0)
    runs = itertools.groupby(rows, lambda row: row.kind == CHANGED)
    hunks = [
        [f"{line[0]} {line[1:].strip()}" for line in unified(list(run))]
        for is_changed, run in runs
        if is_changed
    ]
    ops = [edit.op for edit in change.edits if edit.op]

    def is_harmless(line: str) -> bool:
        return not any(op in line for op in ops)

    shown: list[str] = []
    for hunk in sorted(hunks, key=lambda hunk: all(map(is_harmless, hunk))):
        left = room - len(shown)
        removed, added = ([line for line in hunk if line[0] == sign] for sign in "-+")
        if len(hunk) > left:
            removed, added = (
                sorted(side, key=lambda line: (is_harmless(line), line.endswith("]")))
                for side in (removed, added)
            )
        removed = removed[: max(left // 2, left - len(added))]
        shown += removed + added[: left - len(removed)]
    return shown

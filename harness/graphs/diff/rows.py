"""Two graphs side by side. A line whose values are only renamed counts as unchanged."""

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from harness.graphs.diff.edits import compared
from harness.graphs.diff.pairing import in_common
from harness.graphs.diff.statements import DEF, INPUT

SAME, CHANGED, SKIPPED = "same", "changed", "skipped"
_VARYING = re.compile(r"(?<=^t)\d+$|_[\da-f]{3}(_\d+)?$")  # The number or suffix of a name.


class Row(NamedTuple):
    kind: str
    old: str | None
    new: str | None


def side_by_side(before: str, after: str, context: int = 3) -> list[Row]:
    """The rows of a diff. Unchanged lines beyond `context` become one SKIPPED row."""
    old, new = (text.split("\n") if text else [] for text in (before, after))
    rows = list(_rows(old, new, *_identities(before, after, old, new)))
    if all(row.kind == SAME for row in rows):
        rows = list(_rows(old, new, old, new))
    shown: list[Row] = []
    for kind, members in itertools.groupby(rows, lambda row: row.kind):
        run = list(members)
        head = context if shown else 0
        tail = 0 if run[-1] is rows[-1] else context
        if kind == SAME and (hidden := len(run) - head - tail) > 1:
            run[head : head + hidden] = [Row(SKIPPED, *[f"{hidden} unchanged lines"] * 2)]
        shown += run
    return shown


def _identities(
    before: str, after: str, old_lines: list[str], new_lines: list[str]
) -> tuple[list[Hashable], list[Hashable]]:
    comparison = compared(before, after)
    pairing = comparison.pairing
    old: list[Hashable] = [*old_lines]
    new: list[Hashable] = [*new_lines]
    for side, statements in ((old, pairing.old), (new, pairing.new)):
        for each in statements:
            if each.callee not in (DEF, INPUT):
                side[each.line : each.lines.stop] = [object() for _ in each.lines]
    for one, other in pairing.forward.items():
        first, second = pairing.old[one], pairing.new[other]
        is_same = one not in comparison.altered and first.type == second.type
        if first.callee in (DEF, INPUT):
            continue
        if is_same and len(first.lines) == len(second.lines):
            new[second.line : second.lines.stop] = old[first.line : first.lines.stop]
        elif first.lines[1:] and second.lines[1:]:  # Of a wrapped one, only some lines change.
            for side, texts, lines in (
                (old, old_lines, first.lines),
                (new, new_lines, second.lines),
            ):
                side[lines.start : lines.stop] = [(one, texts[at]) for at in lines]
    return old, new


def _rows(
    old: list[str], new: list[str], old_ids: Sequence[Hashable], new_ids: Sequence[Hashable]
) -> Iterator[Row]:
    left = right = 0
    for one, other in [*in_common(old_ids, new_ids), (len(old), len(new))]:
        for pair in itertools.zip_longest(old[left:one], new[right:other]):
            yield Row(CHANGED, *pair)
        if one < len(old):
            yield Row(SAME, old[one], new[other])
        left, right = one + 1, other + 1


def unified(rows: Sequence[Row]) -> Iterator[str]:
    for kind, members in itertools.groupby(rows, lambda row: row.kind):
        run = list(members)
        if kind == CHANGED:
            yield from (f"-{row.old}" for row in run if row.old is not None)
            yield from (f"+{row.new}" for row in run if row.new is not None)
        else:
            yield from (f"@@ {row.new} @@" if kind == SKIPPED else f" {row.new}" for row in run)


def marked(line: str, other: str | None) -> list[tuple[str, bool]]:
    """The pieces of a changed line, and whether each is missing from its counterpart."""
    if other is None:
        return [(line, False)]
    tokens, others = (re.findall(r"\w+|\W", each) for each in (line, other))
    unnumbered = ([_VARYING.sub("", token) for token in each] for each in (tokens, others))
    shared = {at for at, _ in in_common(*unnumbered)}
    runs = itertools.groupby(enumerate(tokens), lambda pair: pair[0] not in shared)
    return [("".join(token for _, token in run), differs) for differs, run in runs]

"""Puts each change and each failure into exactly one group, and the groups worst first."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from harness.graphs.diff.changes import COLLECTIVE, COPY, FUSION, Edit, GraphChange
from harness.model.stages import STAGES

# Worst first, with the word that stands before a group's title.
SEVERITIES = ("wrong", "expectation", "cost", "change", "fixed")
WRONG, EXPECTATION, COST, CHANGE, FIXED = SEVERITIES

_FEW_VARIANTS = 3
_EDITED = ("rewritten", "after_pass")  # The stages that the user's own code makes.


@dataclass(frozen=True)
class Member:
    case: str
    mode: str
    change: GraphChange | None = None
    text: str = ""  # What a failure says.


@dataclass
class Group:
    severity: str
    causes: list[str]
    members: list[Member]
    also: list[str] = field(default_factory=list)  # The other edits of its graphs.
    costly_also: int = 0  # How many of those, at their start, have a cost.
    bytes: int | None = None  # The largest new copy whose size is known.

    @property
    def title(self) -> str:
        return "; ".join(self.causes)

    @property
    def example(self) -> Member:
        """The member that is quickest to read, but of copies the largest."""

        def effort(member: Member) -> tuple[object, ...]:
            edits = member.change.edits if member.change else ()
            largest = max((each.bytes or 0 for each in edits), default=0)
            length = len(member.change.before) if member.change else len(member.text)
            return -largest, len(edits), length, member.case, member.mode

        return min(self.members, key=effort)

    @property
    def cases(self) -> list[str]:
        return sorted({member.case for member in self.members})


def group_changes(members: Iterable[Member]) -> Iterator[Group]:
    """Groups the graphs that have the same edits. A costly edit outweighs the others."""
    alike: defaultdict[Hashable, list[Member]] = defaultdict(list)
    members = list(members)
    edited = {(x.case, x.mode): x for x in members if x.change and x.change.stage in _EDITED}

    def edits_of(member: Member) -> Sequence[Edit]:
        first = edited.get((member.case, member.mode), member)
        return telling_edits(first if _follows_from(member, first) else member)

    for member in members:
        alike[frozenset(each.cause for each in edits_of(member))].append(member)
    for same_causes in alike.values():
        # One graph with other numbers than 300 others must not hide among them.
        variants: defaultdict[Hashable, list[Member]] = defaultdict(list)
        for member in same_causes:
            values = frozenset(each.text for each in edits_of(member) if each.has_values)
            variants[values].append(member)
        are_few = len(variants) <= _FEW_VARIANTS
        yield from map(_group, variants.values() if are_few else [same_causes])


def _follows_from(later: Member, edited: Member) -> bool:
    """Whether it is what the user's pass or backend has changed, seen again with no new cost."""
    assert later.change and edited.change
    costs = ({x.cause for x in each.edits if x.cost} for each in (later.change, edited.change))
    is_later = STAGES.index(later.change.stage) > STAGES.index(edited.change.stage)
    return is_later and next(costs) <= next(costs)


def telling_edits(member: Member) -> Sequence[Edit]:
    assert member.change
    edits = member.change.edits
    costs = ([x for x in edits if x.cost == cost] for cost in (FUSION, COLLECTIVE, COPY))
    fusions, collectives, copies = costs
    # A write-back comes with the clone before it.
    return (
        fusions
        or collectives
        or [each for each in copies if each.cause == copies[0].cause]
        or edits
    )


def _group(members: list[Member]) -> Group:
    members = sorted(members, key=lambda member: (member.case, member.mode))
    by_cause: defaultdict[str, list[Edit]] = defaultdict(list)
    graphs: Counter[str] = Counter()
    for change in (member.change for member in members if member.change):
        graphs.update({edit.cause for edit in change.edits})
        for edit in change.edits:
            by_cause[edit.cause].append(edit)
    telling = {edit.cause: edit.cost for edit in telling_edits(members[0])}
    causes = [_common_text(by_cause[cause]) for cause in telling]
    others = [cause for cause in by_cause if cause not in telling]
    others.sort(key=lambda cause: not by_cause[cause][0].cost)
    also = [
        _common_text(by_cause[cause])
        + (f" (in {graphs[cause]})" if graphs[cause] < len(members) else "")
        for cause in others
    ]
    sizes = [edit.bytes for edits in by_cause.values() for edit in edits if edit.bytes is not None]
    costly = sum(bool(by_cause[cause][0].cost) for cause in others)
    severity = COST if any(telling.values()) else CHANGE
    return Group(severity, causes, members, also, costly, max(sizes, default=None))


def _common_text(edits: Sequence[Edit]) -> str:
    if len({edit.text for edit in edits}) == 1:
        return edits[0].text
    if edits[0].cost != COPY:
        return edits[0].cause
    known = {edit.bytes for edit in edits} - {None}
    largest = max(edits, key=lambda edit: (edit.bytes or 0, edit.size))
    text = f"{largest.cause} of {'' if len(known) == 1 else 'up to '}{largest.size}"
    symbolic = sorted({edit.size for edit in edits if edit.bytes is None})
    return f"{text} ({symbolic[-1]} with symbolic sizes)" if known and symbolic else text


def worst_first(groups: Iterable[Group]) -> list[Group]:
    def position(group: Group) -> tuple[object, ...]:
        severity = SEVERITIES.index(group.severity)
        return severity, -(group.bytes or 0), -len(group.members), group.title

    return sorted(groups, key=position)

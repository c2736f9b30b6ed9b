"""The edits that turn one graph into another, named so that other graphs can share them."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from harness.graphs.diff.alterations import form_edits, subject, type_changes, type_edit
from harness.graphs.diff.changes import FUSION, Edit, GraphChange
from harness.graphs.diff.costs import Hunk, copy_edits, lost_fusions, new_collectives, new_copies
from harness.graphs.diff.pairing import Pairing, in_common
from harness.graphs.diff.places import with_places
from harness.graphs.diff.statements import DEF, GETITEM, INPUT, GraphStatement, read_statements
from harness.graphs.notes import Place
from harness.model.stages import STAGES

_MADE_FROM = {
    "rewritten": "dynamo",
    "after_pass": "before_pass",
    "post_grad": "aot",
    "post_grad_backward": "aot_backward",
}
_EDITORS = {"rewritten": "backend", "after_pass": "pass"}
_SIZES = "size arithmetic"
_RESPELLED_SIZE = Edit(f"{_SIZES} takes other steps")
_OLD, _NEW = 0, 1
_Place = tuple[int, int]  # A side, and a statement's index there.


def changes_between(
    expected: Mapping[str, str],
    actual: Mapping[str, str],
    places: Mapping[str, Sequence[Place | None]] | None = None,
) -> list[GraphChange]:
    """How each stage changed, between two sets of canonical texts. `places` are of `actual`."""
    changes = []
    for stage in STAGES:
        before, after = expected.get(stage, ""), actual.get(stage, "")
        if before == after:
            continue
        old_source, source = (each.get(_MADE_FROM.get(stage, "")) for each in (expected, actual))
        if before and after:
            edits = compared(before, after).edits(stage, source)
            if places and stage in places:
                edits = with_places(edits, compared(before, after).pairing.new, places[stage])
        else:
            edits = [Edit(f"the {stage} graph is {'new' if after else 'gone'}")]
        is_idle = before not in ("", old_source) and after in ("", source)
        if stage in _EDITORS and is_idle and not any(each.cost == FUSION for each in edits):
            cause = f"lost fusion: your {_EDITORS[stage]} no longer changes the graph"
            edits.insert(0, Edit(cause, cost=FUSION))
        changes.append(GraphChange(stage, before, after, tuple(edits)))
    return changes


class GraphDiff:
    def __init__(self, before: str, after: str) -> None:
        self.pairing = pairing = Pairing(before, after)
        self._sides = pairing.old, pairing.new
        self._paired = pairing.forward, pairing.backward
        self._roots: dict[_Place, _Place] = {}
        self._reads: dict[_Place, set[int]] = defaultdict(set)  # By patch; as old indices.
        self._connect_patches()
        # By the old index of a pair, where it differs.
        self.altered = {
            old: edits
            for old, new in sorted(pairing.forward.items())
            if (edits := list(self._alterations(old, new)))
        }
        order = [pairing.backward[new] for new in sorted(pairing.backward)]
        self._is_reordered = order != sorted(order)
        self._join_neighbours(order)

    def edits(self, stage: str, source: str | None = None) -> list[Edit]:
        """The edits, each once and never none. `source` is what the new graph was made from."""
        old, new = self._sides
        is_final = stage.startswith("post_grad")
        found: list[Edit] = []
        copies = []
        patches = []
        whole: tuple[list[int], list[int]] = [], []  # Graphs that only one side has.
        for removed, added in self._patches().values():
            where = tuple(added or self._successors(removed))
            patches.append(
                patch := Hunk([old[at] for at in removed], [new[at] for at in added], where)
            )
            if any(each.callee == DEF for each in (*patch.removed, *patch.added)):
                found.append(Edit(f"there is a graph or subgraph {'more' if added else 'fewer'}"))
                whole[_OLD].extend(removed)
                whole[_NEW].extend(added)
                continue
            copies += (own := list(new_copies(old, new, removed, added, is_final)))
            if len(own) < len(removed) + len(added):
                found.append(replace(_replacement(patch.removed, patch.added), at=where))
        for removed, added in [whole, *(([a], [b]) for a, b in sorted(self._paired[_OLD].items()))]:
            copies += new_copies(old, new, removed, added, is_final)
        for index, edits in self.altered.items():
            found += [replace(edit, at=(self.pairing.forward[index],)) for edit in edits]
        traced = {each.op for each in read_statements(source)} if source and patches else None
        unpaired = [at for side, at in self._unpaired() if side == _NEW]
        collectives = new_collectives(old, new, unpaired)
        found[:0] = [*lost_fusions(patches, traced), *collectives, *copy_edits(copies)]
        if self._is_reordered:
            found.append(Edit("statements are in another order"))
        merged: dict[Edit, list[int]] = {}
        for edit in found or [Edit("only names or spelling differ")]:
            merged.setdefault(edit, []).extend(edit.at)
        return [replace(edit, at=tuple(at)) for edit, at in merged.items()]

    def _successors(self, removed: Sequence[int]) -> list[int]:
        """The statement that now stands after the removed ones, or before them at the end."""
        forward, old = self.pairing.forward, self.pairing.old
        after, before = range(removed[-1], len(old)), range(removed[0], -1, -1)
        near = (at for side in (after, before) for at in side if at in forward)
        return [*itertools.islice((forward[at] for at in near if not old[at].is_structure), 1)]

    # A patch is a set of statements without a partner that belong together.
    def _root(self, place: _Place) -> _Place:
        while (parent := self._roots.setdefault(place, place)) != place:
            self._roots[place] = place = self._roots[parent]
        return place

    def _join(self, one: _Place, other: _Place) -> None:
        self._roots[self._root(one)] = self._root(other)

    def _unpaired(self) -> Iterator[_Place]:
        for side in (_OLD, _NEW):
            indices = range(len(self._sides[side]))
            yield from ((side, at) for at in indices if at not in self._paired[side])

    def _connect_patches(self) -> None:
        for side, index in self._unpaired():
            statement = self._sides[side][index]
            for other in (*statement.operands, statement.function):
                if other not in self._paired[side]:
                    self._join((side, index), (side, other))
        for side, index in self._unpaired():
            paired = self._paired[side]
            self._reads[self._root((side, index))].update(
                paired[at] if side == _NEW else at
                for at in self._sides[side][index].operands
                if at in paired
            )
        # From here on, patches of the two sides are joined, so each member keeps its own.
        self._reads = {place: self._reads[self._root(place)] for place in self._unpaired()}

    def _join_neighbours(self, order: list[int]) -> None:
        """Joins patches by their place, since an op that writes in place has no reader."""
        steady = {order[at] for _, at in in_common(sorted(order), order)}
        patches = self._patches()
        gaps: dict[int, tuple[list[_Place], list[_Place]]] = defaultdict(lambda: ([], []))
        for side in (_OLD, _NEW):
            gap = -1
            for index, statement in enumerate(self._sides[side]):
                if index in self._paired[side]:
                    old = self._paired[side][index] if side == _NEW else index
                    gap = old if old in steady else gap
                elif statement.computes and not all(patches[self._root((side, index))]):
                    gaps[gap][side].append((side, index))
        for removed, added in gaps.values():
            for place in (*removed, *added) if removed and added else ():
                self._join(place, removed[0])

    def _patches(self) -> dict[_Place, tuple[list[int], list[int]]]:
        patches: dict[_Place, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, index in self._unpaired():
            patches[self._root((side, index))][side].append(index)
        return patches

    def _alterations(self, old_index: int, new_index: int) -> Iterator[Edit]:
        (olds, news), forward = self._sides, self._paired[_OLD]
        old, new = olds[old_index], news[new_index]
        if old.type.startswith("Sym(") and old.type == new.type and old.form != new.form:
            yield _RESPELLED_SIZE  # Its type is its value.
            return
        yield from form_edits(old, new)
        if changed := type_changes(old, new):
            inherited = {
                part
                for at in old.operands
                if at in forward
                for part in type_changes(olds[at], news[forward[at]])
            }
            # Other sizes bring other strides.
            inherited |= {"strides"} if "shape" in changed else set()
            for part in (part for part in changed if part not in inherited):
                yield type_edit(old, part, *changed[part])
        if len(old.operands) == len(new.operands):
            slots = zip(old.operands, new.operands, strict=True)
            if [slot for slot in slots if not self._is_explained(*slot)]:
                yield Edit(f"{subject(old)} reads another value")

    def _is_explained(self, old: int, new: int) -> bool:
        """Whether an operand is the same value, but for the patches between it and its reader."""
        forward, backward = self._paired
        if old not in forward and new not in backward:
            self._join((_OLD, old), (_NEW, new))
        before = {old} if old in forward else self._reads[_OLD, old]
        after = {backward[new]} if new in backward else self._reads[_NEW, new]
        return not (before and after and before.isdisjoint(after))


@functools.lru_cache(maxsize=8)  # The modes of a case share most graphs.
def compared(before: str, after: str) -> GraphDiff:
    return GraphDiff(before, after)


def _replacement(removed: Sequence[GraphStatement], added: Sequence[GraphStatement]) -> Edit:
    gone, come = _names(removed), _names(added)
    if set(gone | come) == {_SIZES} and not (gone and come):
        return _RESPELLED_SIZE
    if gone and come:
        cause = f"{_listed(sorted(gone))} became {_listed(sorted(come))}"
        return Edit(cause, f"{_counted(gone)} became {_counted(come)}")
    names = sorted(gone or come)
    return Edit(f"{_listed(names)} {'are' if names[1:] else 'is'} {'gone' if gone else 'new'}")


def _names(statements: Sequence[GraphStatement]) -> Counter[str]:
    """Counts the statements by name, less the unpacking and sizes that come with their ops."""
    ops = [each for each in statements if each.callee != GETITEM and not each.is_size]
    return Counter(map(_name, ops or statements))


def _name(statement: GraphStatement) -> str:
    if statement.is_size and statement.callee != INPUT:
        return _SIZES
    return subject(statement) if statement.op == statement.callee else f"`{statement.op}`"


def _counted(names: Counter[str]) -> str:
    return _listed([f"{name} x{n}" if n > 1 else name for name, n in sorted(names.items())])


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

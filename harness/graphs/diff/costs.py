"""The edits that cost time or memory: new copies, new collectives and lost fusions."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from harness.graphs.collective_names import collective_of
from harness.graphs.diff.changes import COLLECTIVE, COPY, FUSION, Edit
from harness.graphs.diff.statements import GraphStatement
from harness.graphs.types import tensor_parts

_COPIES = ("clone", "contiguous", "_to_copy", "device_put", "cat", "stack")
# Before Inductor's reinplacing, these are only how a functional graph spells a write.
_WRITE_BACKS = re.compile(r"copy_?|\w+_scatter")
_FUSED = re.compile(r"add(mm|bmm|mv|cmul|cdiv)|baddbmm|fma|_?scaled_dot_product\w*|_foreach_\w+")


class CopySize(NamedTuple):
    factor: int  # Bytes, times the symbols.
    symbols: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "*".join([f"{self.factor:,}", *self.symbols]) + " bytes"


class Hunk(NamedTuple):
    """The statements that were removed and added together."""

    removed: list[GraphStatement]
    added: list[GraphStatement]
    at: tuple[int, ...]  # Where that is in the new graph.


class Copy(NamedTuple):
    at: int
    op: str
    size: CopySize


def size_of(annotation: str) -> CopySize | None:
    if not (parts := tensor_parts(annotation)):
        return None
    bits = re.search(r"\d+", parts[0])
    sizes = [each.strip() for each in re.split(r",(?![^()]*\))", parts[1][1:-1]) if each]
    sizes = [part for each in sizes for part in _factors(each)]
    factor = math.prod(int(each) for each in sizes if each.isdecimal())
    symbols = [each if each.isalnum() else f"({each})" for each in sizes if not each.isdecimal()]
    return CopySize(factor * max(int(bits[0]) // 8 if bits else 1, 1), tuple(sorted(symbols)))


def _factors(size: str) -> list[str]:
    if not re.fullmatch(r"[\w*]+", size):
        return [size]
    powers = re.findall(r"(\w+)(?:\*\*(\d))?", size)
    return [base for base, exponent in powers for _ in range(int(exponent or 1))]


def _copies(
    graph: Sequence[GraphStatement],
    indices: Iterable[int],
    is_final: bool,
    also: Collection[str] = (),
) -> Iterator[Copy]:
    for index in indices:
        each = graph[index]
        is_write = each.builtin in also or _WRITE_BACKS.fullmatch(each.builtin)
        if each.builtin in _COPIES or (is_final and is_write):
            if each.builtin == "copy_" and len(set(each.operands)) == 1:
                continue  # Inductor drops a copy of a tensor to itself.
            annotation = each.type or (graph[each.operands[0]].type if each.operands else "")
            if size := size_of(annotation):
                yield Copy(index, each.op, size)


def new_copies(
    old: Sequence[GraphStatement],
    new: Sequence[GraphStatement],
    removed: Sequence[int],
    added: Sequence[int],
    is_final: bool,
) -> Iterator[Copy]:
    """Each added copy that no removed one as large makes up for."""
    credit: Counter[tuple[str, ...]] = Counter()
    for _, _, size in _copies(old, removed, is_final):
        credit[size.symbols] += size.factor
    no_longer_in_place = {old[at].builtin[:-1] for at in removed if old[at].builtin.endswith("_")}
    for copy in _copies(new, added, is_final, no_longer_in_place):
        credit[copy.size.symbols] -= copy.size.factor
        if credit[copy.size.symbols] < 0:
            yield copy


def copy_edits(copies: Sequence[Copy]) -> Iterator[Edit]:
    """One edit for all the copies that an op makes."""
    totals: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for _, op, size in copies:
        totals[op, size.symbols] += size.factor
    for (op, symbols), factor in totals.items():
        cause, size = f"new copy: `{op}`", CopySize(factor, symbols)
        known = None if symbols else factor
        at = tuple(each.at for each in copies if (each.op, each.size.symbols) == (op, symbols))
        yield Edit(cause, f"{cause} of {size}", COPY, op=op, size=str(size), bytes=known, at=at)


def lost_fusions(patches: Sequence[Hunk], traced: Collection[str] | None) -> Iterator[Edit]:
    """The fused ops that gave way to their parts. `traced` are the stage before's ops."""
    counted = [
        [Counter(each.op for each in side if each.computes) for side in patch[:2]]
        for patch in patches
    ]
    # A part that writes in place may stand apart from the rest of what was fused.
    apart = Counter(op for gone, come in counted if not gone for op in come.elements())
    for (removed, _, at), (gone, come) in zip(patches, counted, strict=True):
        fused = {each.op for each in removed if each.is_custom or _FUSED.fullmatch(each.builtin)}
        fused = {op for op in fused if "c10d" not in op.partition(".")[0]}
        is_in_place = any(each.is_custom and not each.type for each in removed)
        parts = [*come.elements(), *(apart.elements() if fused and is_in_place else ())]
        for op in sorted(fused & set(gone - come)):
            was_put_in = (
                traced is not None and op not in traced and any(map(traced.__contains__, parts))
            )
            # What the program itself calls may have gone into a new fusion, which stands apart.
            own = come.total() if traced and op in traced else len(parts)
            if was_put_in or own > gone.total():
                yield Edit(f"lost fusion: `{op}`", cost=FUSION, op=op, at=at)


def new_collectives(
    old: Sequence[GraphStatement], new: Sequence[GraphStatement], added: Collection[int]
) -> Iterator[Edit]:
    before, now = (Counter(collective_of(each.op) for each in side) for side in (old, new))
    for kind in sorted(filter(None, now - before)):
        at = tuple(index for index in sorted(added) if collective_of(new[index].op) == kind)
        yield Edit(f"new collective: `{kind}`", cost=COLLECTIVE, op=kind, at=at)

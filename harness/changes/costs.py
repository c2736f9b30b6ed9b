"""The edits that cost time or memory: new copies and lost fusions."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from harness.changes.statements import Statement
from harness.graphs.types import tensor_parts
from harness.report import COPY, FUSION, Edit

_COPIES = ("clone", "contiguous", "_to_copy", "cat", "stack")
# Before Inductor's reinplacing, these are only how a functional graph spells a write.
_WRITE_BACKS = re.compile(r"copy_?|\w+_scatter")
_FUSED = re.compile(r"add(mm|bmm|mv|cmul|cdiv)|baddbmm|fma|_?scaled_dot_product\w*|_foreach_\w+")


class Size(NamedTuple):
    factor: int  # Bytes, times the symbols.
    symbols: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "*".join([f"{self.factor:,}", *self.symbols]) + " bytes"


def size_of(annotation: str) -> Size | None:
    if not (parts := tensor_parts(annotation)):
        return None
    bits = re.search(r"\d+", parts[0])
    sizes = [each.strip() for each in re.split(r",(?![^()]*\))", parts[1][1:-1]) if each]
    factor = math.prod(int(each) for each in sizes if each.isdecimal())
    symbols = [each if each.isalnum() else f"({each})" for each in sizes if not each.isdecimal()]
    return Size(factor * max(int(bits[0]) // 8 if bits else 1, 1), tuple(sorted(symbols)))


def _copies(
    graph: Sequence[Statement], indices: Iterable[int], is_final: bool
) -> Iterator[tuple[Statement, Size]]:
    for each in (graph[index] for index in indices):
        if each.builtin in _COPIES or (is_final and _WRITE_BACKS.fullmatch(each.builtin)):
            if each.builtin == "copy_" and len(set(each.operands)) == 1:
                continue  # Inductor drops a copy of a tensor to itself.
            annotation = each.type or (graph[each.operands[0]].type if each.operands else "")
            if size := size_of(annotation):
                yield each, size


def new_copies(
    old: Sequence[Statement],
    new: Sequence[Statement],
    removed: Iterable[int],
    added: Iterable[int],
    is_final: bool,
) -> Iterator[Edit]:
    """The copies among `added` that none as large among `removed` makes up for."""
    credit: Counter[tuple[str, ...]] = Counter()
    for _, size in _copies(old, removed, is_final):
        credit[size.symbols] += size.factor
    for statement, size in _copies(new, added, is_final):
        credit[size.symbols] -= size.factor
        if credit[size.symbols] < 0:
            cause = f"new copy: `{statement.op}`"
            known = None if size.symbols else size.factor
            yield Edit(cause, f"{cause} of {size}", COPY, bytes=known)


def lost_fusions(
    removed: Sequence[Statement], added: Sequence[Statement], traced: Collection[str] | None
) -> Iterator[Edit]:
    """`traced` are the ops of the stage before, if it is known."""
    gone, come = (Counter(each.op for each in side if each.computes) for side in (removed, added))
    gone, come = gone - come, come - gone
    fused = {each.op for each in removed if each.is_custom or _FUSED.fullmatch(each.builtin)}
    for op in sorted(fused & set(gone)):
        was_put_in = traced is not None and op not in traced and not come.keys().isdisjoint(traced)
        if was_put_in or come.total() > gone[op]:
            yield Edit(f"lost fusion: `{op}`", cost=FUSION)

"""Finds which statement of a new graph is which of the old one."""

import difflib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from harness.graphs.diff.statements import DEF, GETITEM, INPUT, GraphStatement, read_statements


def in_common(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """The positions of a longest common subsequence."""
    numbers: dict[Hashable, int] = {}
    first, second = ([numbers.setdefault(x, len(numbers)) for x in side] for side in (old, new))
    blocks: Iterable[Any]
    try:
        from rapidfuzz.distance import LCSseq
    except ImportError:  # On an offline host. difflib is quadratic on a model's repeated layers.
        blocks = difflib.SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    else:
        blocks = LCSseq.editops(first, second).as_matching_blocks()
    for block in blocks:
        yield from ((block.a + step, block.b + step) for step in range(block.size))


class Pairing:
    def __init__(self, before: str, after: str) -> None:
        self.old, self.new = read_statements(before), read_statements(after)
        self.forward: dict[int, int] = {}
        self.backward: dict[int, int] = {}
        numbers: dict[Hashable, int] = {}
        sides = self.old, self.new
        one, other = ([each.type for each in side if each.callee == INPUT] for side in sides)
        values = [_value_numbers(side, numbers, by_place=one == other) for side in sides]
        self._pair_anywhere(*values)
        self._pair_in_order(_text)
        self._pair_anywhere(*([*map(_text, side)] for side in (self.old, self.new)))
        self._pair_in_order(lambda each: each.type if each.is_size else object())
        self._pair_in_order(lambda each: (each.op, each.form))
        self._pair_in_order(lambda each: each.op)
        for old, new in list(self.forward.items()):
            if self.old[old].callee == GETITEM and not self._share_source(old, new):
                del self.forward[old], self.backward[new]

    def _share_source(self, old: int, new: int) -> bool:
        """Whether two elements of results come from paired ops. By themselves they look alike."""
        sources = self.old[old].operands[:1], self.new[new].operands[:1]
        return not all(sources) or (
            sources[0][0] in self.forward and sources[1][0] in self.backward
        )

    def _pair(self, old: int, new: int) -> None:
        self.forward[old], self.backward[new] = new, old

    def _pair_anywhere(self, old: Sequence[Hashable], new: Sequence[Hashable]) -> None:
        waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, key in enumerate(old):
            if index not in self.forward:
                waiting[key].append(index)
        for index, key in enumerate(new):
            if index not in self.backward and waiting[key]:
                self._pair(waiting[key].popleft(), index)

    def _pair_in_order(self, key: Callable[[GraphStatement], Hashable]) -> None:
        """Pairs already made keep the others in their places."""
        if len(self.forward) in (len(self.old), len(self.new)):
            return
        old = [at if at in self.forward else key(each) for at, each in enumerate(self.old)]
        new = [self.backward.get(at, key(each)) for at, each in enumerate(self.new)]
        for one, other in in_common(old, new):
            self._pair(one, other)


def _text(statement: GraphStatement) -> Hashable:
    return statement.callee, statement.type, statement.form


def _value_numbers(
    statements: list[GraphStatement], numbers: dict[Hashable, int], by_place: bool
) -> list[int]:
    """Numbers the statements, alike where they compute the same from the same inputs."""
    signatures: defaultdict[int, list[str]] = defaultdict(list)
    for each in statements:
        if each.callee == INPUT:
            signatures[each.function].append(each.type)
    ordinals: dict[int, int] = {}
    found: list[int] = []
    for index, each in enumerate(statements):
        origin: Hashable = tuple(found[operand] for operand in each.operands)
        if each.callee == DEF:
            ordinals[index] = len(ordinals)
            signature = numbers.setdefault(tuple(signatures[index]), len(numbers))
        elif each.callee == INPUT and not each.form:
            # An unnamed input is known by its place among the same inputs, or else by its suffix.
            has_suffix = "_" in each.name and not by_place
            origin = each.name if has_suffix else (signature, index - each.function)
        key = ordinals.get(each.function), _text(each), origin
        found.append(numbers.setdefault(key, len(numbers)))
    return found

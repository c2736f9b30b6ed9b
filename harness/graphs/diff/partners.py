"""Finds which graph of one log is which of another, when none are equal."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from harness.graphs.diff.statements import read_statements

_CANDIDATES = 24  # How many graphs each is compared with, so that the time stays linear.
_Features = frozenset[int]


def partners(
    old: Sequence[tuple[str, str]], new: Sequence[tuple[str, str]]
) -> Iterator[tuple[int, int]]:
    """Pairs the positions of the most alike graphs first. Each is a text and a compile's id."""
    left, right = ({at: _features(*each) for at, each in enumerate(side)} for side in (old, new))

    def distance(pair: tuple[int, int]) -> tuple[object, ...]:
        one, other = left[pair[0]], right[pair[1]]
        shared = len(one & other)
        return -shared / (len(one) + len(other) - shared), pair

    while left and right:
        for one, other in sorted(_candidates(left, right), key=distance):
            if one in left and other in right:
                del left[one], right[other]
                yield one, other


def _candidates(
    left: dict[int, _Features], right: dict[int, _Features]
) -> Iterator[tuple[int, int]]:
    """For each new graph, the old ones that share its rarest features; of many, the nearest."""
    having: defaultdict[int, list[int]] = defaultdict(list)
    for position, features in left.items():
        for feature in features:
            having[feature].append(position)
    everyone = list(left)
    for rank, (position, features) in enumerate(right.items()):
        opposite = everyone[rank * len(left) // len(right)]
        found: set[int] = set()
        shared = (having[each] for each in features if each in having)
        for group in [
            *sorted(shared, key=lambda group: (len(group), group[0], group[-1])),
            everyone,
        ]:
            end = min(bisect.bisect(group, opposite) + _CANDIDATES // 2, len(group))
            start = max(end - _CANDIDATES, 0)
            found.update(group[start : start + _CANDIDATES])
            if len(found) >= _CANDIDATES:
                break
        yield from ((each, position) for each in found)


def _features(text: str, compile_id: str) -> _Features:
    statements = read_statements(text)
    seen: Counter[Hashable] = Counter()
    for each in statements:
        operands = tuple(statements[at].op for at in each.operands)
        seen.update([each.op, each.type, (each.type, each.form), (each.op, operands)])
    counted = ((feature, n) for feature, times in seen.items() for n in range(times))
    return frozenset(map(hash, [*counted, compile_id]))

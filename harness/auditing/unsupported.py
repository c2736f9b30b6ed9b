"""The variants that an op is declared not to take."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from harness.auditing.arguments import AUTOCAST, DTYPES, OPTIONAL
from harness.auditing.layouts import CHANNELS_LAST, PIECES
from harness.auditing.shapes import EMPTY, INNER_SIZES, RANKS, SIZES
from harness.capture.frozen_call import argument_of
from harness.checks.contracts import rules
from harness.model.errors import DeclarationError, did_you_mean
from harness.variants.layouts import unsupported_words

BACKWARD = "backward"
DECLARED = "declared unsupported"

_ANY = ""
_WORDS = (
    *(PIECES, CHANNELS_LAST, SIZES, INNER_SIZES, EMPTY, RANKS, DTYPES, OPTIONAL, AUTOCAST),
    *(BACKWARD, *rules.DECLARABLE),
)
# By word, the one that covers it too. A piece of a buffer has an offset.
_COVERED_BY = {PIECES: "offset", CHANNELS_LAST: "transposed", INNER_SIZES: SIZES, EMPTY: SIZES}


@dataclass(frozen=True)
class Unsupported:
    pairs: frozenset[tuple[str, str]] = frozenset()  # (argument, word)

    @classmethod
    def parse(cls, value: object, arguments: Collection[str]) -> Unsupported:
        by_argument = value if isinstance(value, Mapping) else {_ANY: value or ()}
        pairs = set()
        for argument, words in by_argument.items():
            if argument != _ANY and argument not in arguments:
                raise DeclarationError(
                    f"unsupported= names {argument!r}, which is no argument of the op."
                    + did_you_mean(argument, arguments)
                )
            pairs |= {(argument, each) for each in unsupported_words(words, _WORDS)}
        return cls(frozenset(pairs))

    def covers(self, word: str, paths: Iterable[str]) -> bool:
        words = word, _COVERED_BY.get(word, word)
        names = [_ANY, *map(argument_of, paths)]
        return any((name, each) in self.pairs for name in names for each in words)

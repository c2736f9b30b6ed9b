"""The variants that an op is declared not to take."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from harness.capture.frozen_call import argument_of
from harness.checks.contracts import rules
from harness.model.errors import DeclarationError, did_you_mean
from harness.variants import unsupported_words
from harness.variants.variant import FOR_AUDIT

BACKWARD = "backward"
DECLARED = "declared unsupported"

_ANY = ""
_WORDS = (BACKWARD, *rules.DECLARABLE)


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
            pairs |= {(argument, each) for each in unsupported_words(words, FOR_AUDIT, _WORDS)}
        return cls(frozenset(pairs))

    def covers(self, word: str, paths: Iterable[str]) -> bool:
        return any((name, word) in self.pairs for name in [_ANY, *map(argument_of, paths)])

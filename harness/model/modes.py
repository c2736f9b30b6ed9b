"""The compile modes, and the words that select and describe sets of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from harness.model.errors import DeclarationError, did_you_mean

EAGER = "eager"
BACKENDS = ("aot_eager", "inductor")
DEVICES = ("cpu", "cuda")
AXES = (("static", "dynamic"), ("v1", "v2"), ("default", "inference"))
AXIS_WORDS = tuple(word for axis in AXES for word in axis)

Words = tuple[str, ...]
Selector = str | Sequence[str]


class Mode(NamedTuple):
    backend: str
    shapes: str
    functionalization: str
    grad: str

    def __str__(self) -> str:
        return "-".join(self)

    @classmethod
    def parse(cls, name: str) -> Mode:
        return cls(*name.split("-"))

    @property
    def dynamic(self) -> bool:
        return self.shapes == "dynamic"

    @property
    def v2(self) -> bool:
        return self.functionalization == "v2"

    @property
    def inference(self) -> bool:
        return self.grad == "inference"

    @property
    def rank(self) -> tuple[str, list[int]]:
        """Sorts modes in the order of `matrix`."""
        return self.backend, [AXIS_WORDS.index(word) for word in self[1:]]

    def has(self, words: Iterable[str]) -> bool:
        return all(word in self for word in words)


def matrix(backends: Iterable[str] = BACKENDS) -> list[Mode]:
    return [Mode(*words) for words in itertools.product(backends, *AXES)]


def backends_of(modes: Iterable[Mode]) -> tuple[str, ...]:
    """The columns of a grid that shows these modes. The default backends come together."""
    used = {mode.backend for mode in modes}
    return BACKENDS if used <= set(BACKENDS) else tuple(sorted(used))


def parse_selector(selector: object, backends: Sequence[str]) -> list[Words]:
    """Reads a `modes=` value as alternatives, each a set of words that must all hold."""
    texts = [selector] if isinstance(selector, str) else selector
    if not isinstance(texts, list | tuple | set | frozenset) or not texts:
        raise DeclarationError(
            f'modes= takes words such as "inductor-v2", or a list of those; got {selector!r}.'
        )
    known = [*backends, *AXIS_WORDS]
    alternatives = []
    for text in texts:
        words = tuple(str(text).split("-"))
        for word in words:
            if word not in known:
                raise DeclarationError(
                    f"Unknown mode word {word!r} in {text!r}.{did_you_mean(word, known)} "
                    f"The words, joined by '-', are {', '.join(known)}."
                )
        if not any(mode.has(words) for mode in matrix(backends)):
            raise DeclarationError(
                f"No mode is {text!r}: words joined by '-' must all hold. Use a list for 'or'."
            )
        alternatives.append(words)
    return alternatives


def select(selector: object, backends: Sequence[str]) -> list[Mode]:
    """The modes that a `modes=` value names; None names them all."""
    alternatives = [()] if selector is None else parse_selector(selector, backends)
    return [mode for mode in matrix(backends) if any(map(mode.has, alternatives))]


def cover(modes: Collection[Mode], expand: Callable[[Words], set[Mode]]) -> list[Words]:
    """Few and short word sets that, by `expand`, name exactly `modes`."""
    wanted = set(modes)
    axes = [sorted({mode.backend for mode in wanted}), *AXES]
    choices = itertools.product(*[[*axis, ""] for axis in axes])
    candidates = [tuple(filter(None, choice)) for choice in choices]
    fitting = {words: named for words in candidates if (named := expand(words)) <= wanted}
    chosen = []
    while wanted:
        best = max(fitting, key=lambda words: (len(fitting[words] & wanted), -len(words)))
        chosen.append(best)
        wanted -= fitting[best]
    return chosen


def describe(modes: Collection[Mode], among: Collection[Mode]) -> str:
    """What sets `modes` apart from the rest of `among`, as in "only dynamic, v1"."""
    if len(modes) == 1:
        return f"only {next(iter(modes))}"
    if set(modes) == set(among):
        return f"all {len(set(among))} modes run"
    alternatives = cover(modes, lambda words: {mode for mode in among if mode.has(words)})
    return "only " + "; or ".join(", ".join(words) for words in alternatives)

"""The compile modes, and the words that select and describe sets of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from harness.model.errors import DeclarationError, did_you_mean

EAGER = "eager"
ONLY_EAGER = "TORCH_OP_HARNESS_ONLY_EAGER"  # With it set, an audit with no modes= compiles nothing.
# The runners of a selector or a golden heading that names none. Released goldens rely on it.
STANDARD = ("aot_eager", "inductor")
PRODUCTION = ("stock", "restart", "export", "aoti")
OWN = "own"  # The runner of a case's `compile=`.
WATCH, AUDIT, FUZZ = "watch", "audit", "fuzz"  # In reports, in the place of a mode.
SETS = ("standard", "production", "quick")
# torch's default mode, and three with which it shows the most of the catalogue's bugs.
QUICK = (
    "inductor-static-v2-default",
    "inductor-static-v1-default",
    "inductor-dynamic-v1-inference",
    "aot_eager-static-v2-inference",
)
DEVICES = ("cpu", "cuda")
AXES = {
    "shapes": ("static", "dynamic"),
    "functionalization": ("v1", "v2"),
    "grad": ("default", "inference"),
}
AXIS_WORDS = tuple(word for words in AXES.values() for word in words)

Words = tuple[str, ...]
Selector = str | Sequence[str]


class Mode(NamedTuple):
    """A runner's name, and a word for each axis that it has. It can be read without the runner."""

    runner: str
    shapes: str = ""
    functionalization: str = ""
    grad: str = ""

    def __str__(self) -> str:
        return "-".join(filter(None, self))

    @classmethod
    def parse(cls, name: str) -> Mode:
        runner, *words = name.split("-")
        return cls(runner, **{axis: w for axis in AXES for w in words if w in AXES[axis]})

    @property
    def axes(self) -> list[str]:
        return [axis for axis in AXES if getattr(self, axis)]

    @property
    def dynamic(self) -> bool:
        return self.shapes == "dynamic"

    @property
    def v2(self) -> bool:
        return self.functionalization != "v1"  # It is torch's default.

    @property
    def inference(self) -> bool:
        return self.grad == "inference"

    @property
    def rank(self) -> tuple[str, list[int]]:
        """A key that sorts modes in the order of `matrix`."""
        return self.runner, [AXIS_WORDS.index(word) for word in self[1:] if word]

    def spelled_out(self) -> Mode:
        """The mode with all axes, in which those that it lacks are as it really runs."""
        shapes, version = self.shapes or "static", self.functionalization or "v2"
        return Mode(self.runner, shapes, version, self.grad or "default")

    def has(self, words: Iterable[str]) -> bool:
        return all(word in self for word in words)


def matrix(runners: Iterable[str] = STANDARD, axes: Collection[str] = AXES) -> list[Mode]:
    choices = (words if axis in axes else [""] for axis, words in AXES.items())
    return [Mode(*words) for words in itertools.product(runners, *choices)]


def columns_for(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    """The columns of a grid that shows these modes. The standard runners come together."""
    axes = {mode.runner: mode.axes for mode in modes}
    standard = matrix() if axes.keys() & STANDARD else []
    others = (matrix([runner], axes[runner]) for runner in sorted(axes.keys() - STANDARD))
    return tuple(itertools.chain(standard, *others))


def select(selector: object, default: Sequence[Mode], others: Sequence[Mode] = ()) -> list[Mode]:
    """The modes that a `modes=` value names. Only a runner's or a set's name reaches `others`."""
    if selector is None:
        return list(default)
    texts = [selector] if isinstance(selector, str) else selector
    if not isinstance(texts, list | tuple | set | frozenset) or not texts:
        raise DeclarationError(
            f'modes= takes words such as "inductor-v2", or a list of those; got {selector!r}.'
        )
    runners = dict.fromkeys(mode.runner for mode in [*others, *default])
    known, chosen = [*runners, *AXIS_WORDS, *SETS], named_by(map(str, texts), default, others)
    for text in map(str, texts):
        for word in text.split("-"):
            if word in PRODUCTION and word not in known:
                raise DeclarationError(
                    f"There is no mode {word!r} here: compile= and backend= take the place of "
                    f"torch's own way to compile. The runners are {', '.join(runners)}."
                )
            if word == EAGER and word not in known:
                raise DeclarationError(
                    "'eager' is a mode of audits only. A case compares its modes with eager."
                )
            if word not in known:
                raise DeclarationError(
                    f"Unknown mode word {word!r} in {text!r}.{did_you_mean(word, known)} "
                    f"The words, joined by '-', are {', '.join(known)}."
                )
        if not (named_by([text], default, others) or (chosen and text in SETS)):
            raise DeclarationError(
                f"No mode is {text!r}: words joined by '-' must all hold, and the modes here are "
                f"like {default[0]}. Use a list for 'or'."
            )
    return chosen


def named_by(texts: Iterable[str], default: Sequence[Mode], others: Sequence[Mode]) -> list[Mode]:
    """The modes for which all words of some text hold."""
    everything = list(dict.fromkeys([*others, *default]))
    runners = {mode.runner for mode in everything}
    production = [each for each in everything if each.runner in PRODUCTION and each not in default]
    sets = dict(zip(SETS, [default, production, list(filter(_is_quick, default))], strict=True))
    for name in runners:  # A backend may be called what a set is.
        sets.pop(name, None)

    def is_named(mode: Mode, words: list[str]) -> bool:
        is_reached = mode in default or any(word in runners or word in sets for word in words)
        return is_reached and all(mode in sets[w] if w in sets else w in mode for w in words)

    alternatives = [text.split("-") for text in texts]
    return [mode for mode in everything if any(is_named(mode, words) for words in alternatives)]


def _is_quick(mode: Mode) -> bool:
    """Another runner has the same words, of the axes that it has."""
    words = mode if mode.runner in STANDARD else mode[1:]
    return any(Mode.parse(name).has(filter(None, words)) for name in QUICK)


def cover(modes: Collection[Mode], expand: Callable[[Words], set[Mode]]) -> list[Words]:
    """Finds few and short word sets that, by `expand`, name exactly `modes`."""
    wanted = set(modes)
    axes = [sorted({mode.runner for mode in wanted}), *AXES.values()]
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

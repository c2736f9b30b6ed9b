"""Results as plain data."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.model.modes import EAGER, Mode, describe

KINDS = (
    "contract",
    "crash",
    "output",
    "mutation",
    "metadata",
    "aliasing",
    "gradient",
    "expectation",
    "golden",
)
# The compiled code did not do what eager does.
WRONG_KINDS = ("crash", "output", "mutation", "metadata", "aliasing", "gradient")
# With only these kinds of failure, a cell still computed what eager did.
KINDS_WITH_RIGHT_VALUES = ("expectation", "golden")

# What became of a cell, with its letter in a grid.
OUTCOME_LETTERS = {
    "contract": "T",
    "crash": "C",
    "output": "O",
    "mutation": "M",
    "metadata": "D",
    "aliasing": "A",
    "gradient": "R",
    "expectation": "E",
    "golden": "G",
    "error": "!",
    "passed": ".",
    "accepted": "+",
    "replayed": "r",
    "known bug": "x",
    "skipped": "s",
    "not run": "-",
}
FINE_OUTCOMES = ("passed", "accepted", "replayed", "known bug", "skipped")

INTERPRETED = "Triton kernels ran under Triton's interpreter, on the CPU."
REPLAYED = (
    "This is a replay of the post-grad graph, with Triton's interpreter. Inductor made no code."
)

NO_COMPILER = (
    "No working C++ compiler was found, and Inductor needs one to build CPU kernels.\n"
    "  Install g++ or clang++, or set CXX to its path.\n"
    '  The aot_eager modes run without one: pytest -k aot_eager, or modes="aot_eager".'
)


@dataclass(frozen=True)
class Blame:
    """Where a failure comes from. docs/blame.md lists the stages."""

    stage: str
    culprit: str = ""  # The name of the pass, or the op whose lowering is wrong.
    looks_like: tuple[str, ...] = ()  # Names in the catalogue of torch's bugs.
    reproducer: str = ""  # The path of a script that was seen to fail.


@dataclass(frozen=True)
class Failure:
    """One kind of difference in one mode. In `message`, details are indented under findings."""

    mode: str
    kind: str
    message: str
    blame: Blame | None = None

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Failure:
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**data, "blame": data["blame"] and Blame(**data["blame"])})

    def __str__(self) -> str:
        return f"[{self.kind}] {self.message}"

    @property
    def is_verdict(self) -> bool:
        """False if the case, its op or the machine is at fault, so that no mode was judged."""
        return self.mode != EAGER and self.message != NO_COMPILER

    @property
    def likeness(self) -> tuple[str, str]:
        """Equal for failures that a reader needs to see only once."""
        if self.kind == "golden":
            return self.kind, self.message
        # Details are left out since a wrong read gives other garbage each time.
        return self.kind, re.sub(r"(?m)^ .*\n?", "", self.message)


COPY, FUSION = "copy", "fusion"


@dataclass(frozen=True)
class Edit:
    """One way in which a graph changed."""

    cause: str  # Equal in all graphs that make the same edit.
    exact: str = ""  # With this graph's numbers, where it has any.
    cost: str = ""  # COPY or FUSION.
    has_values: bool = False  # Whether other numbers in `exact` may mean another edit.
    op: str = ""  # That makes the copy, or that was fused.
    size: str = ""  # Of a copy.
    bytes: int | None = None  # Of a copy whose sizes are not symbolic.

    @property
    def text(self) -> str:
        return self.exact or self.cause


@dataclass(frozen=True)
class GraphChange:
    stage: str
    before: str
    after: str
    edits: tuple[Edit, ...]

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> GraphChange:
        # Many modes share a graph, and a controller keeps them all.
        texts = (sys.intern(data[key]) for key in ("stage", "before", "after"))
        stage, before, after = texts
        return cls(stage, before, after, tuple(Edit(**each) for each in data["edits"]))


@dataclass(frozen=True)
class Writes:
    """A stretch of an argument's storage, in boxes. Each string has a 0 or a 1 for each box."""

    argument: str
    dtype: str
    elements: int  # In the whole storage.
    start: int
    per_box: int
    view: str  # The argument's own elements.
    eager: str  # Those whose bytes the call changed.
    compiled: str
    differ: str


@dataclass(repr=False)
class Report:
    """What `check` found. The dictionaries are keyed by mode name."""

    modes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)
    graphs: dict[str, dict[str, str]] = field(default_factory=dict)
    logs: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"
    replayed: list[str] = field(default_factory=list)  # Inductor made no code for these.
    not_run: dict[str, str] = field(default_factory=dict)  # With the reason.

    @property
    def ok(self) -> bool:
        """A report in which no mode could run is no pass."""
        return not self.failures and (not self.not_run or bool(self.graphs))

    def __bool__(self) -> bool:
        # Otherwise `assert check(...)` would always pass.
        return self.ok

    def __repr__(self) -> str:
        if not self.failures:
            known = len({failure.mode for failure in self.known})
            others = {
                "failed as known": known,
                "only replayed, with no code from Inductor": len(self.replayed),
                f"not run: {next(iter(self.not_run.values()), '')}": len(self.not_run),
            }
            passed = count(max(len(self.modes) - sum(others.values()), 0), "mode")
            where = "" if self.device == "cpu" else f" on {self.device}"
            listed = [f"{number} {what}" for what, number in others.items() if number]
            return ", ".join([f"{passed} passed{where}", *listed])
        return "\n".join(self.explanations(self.failures))

    def explanations(self, failures: Iterable[Failure]) -> list[str]:
        """One text for the failures that are alike."""
        alike: dict[tuple[str, str], list[Failure]] = {}
        for failure in failures:
            alike.setdefault(failure.likeness, []).append(failure)
        return [self._explain(group) for group in alike.values()]

    def _explain(self, group: list[Failure]) -> str:
        first = group[0]
        if first.mode == EAGER:
            return str(first)
        where = self._where(_parse(failure.mode for failure in group))
        return f'{first}\n  fails in: {where}\n  rerun with: modes="{first.mode}"'

    def _where(self, modes: set[Mode]) -> str:
        return describe(modes, _parse(self.modes))


@dataclass(repr=False)
class AuditReport(Report):
    """What `audit` found. `failures` has the op's own faults, and torch's only if it was strict."""

    torch_faults: list[Failure] = field(default_factory=list)  # Any op would meet these.
    variants: list[str] = field(default_factory=list)  # Those that ran.
    skipped: dict[str, str] = field(default_factory=dict)  # With the reason.

    def __repr__(self) -> str:
        lines = self.explanations(self.failures) or ["No fault was found in the op."]
        if uses := [each for each in self.torch_faults if each not in self.failures]:
            lines.append("torch miscompiles these uses of any op (see .torch_faults):")
            lines += [f"  {line}" for line in self._in_brief(uses)]
        ran = f"{count(len(self.variants), 'variant')} ran, {len(self.skipped)} skipped."
        return "\n".join([*lines, ran])

    def _in_brief(self, failures: list[Failure]) -> Iterator[str]:
        by_program: dict[str, list[Failure]] = {}
        for failure in failures:
            by_program.setdefault(failure.message.partition("\n")[0], []).append(failure)
        for heading, group in by_program.items():
            known = dict.fromkeys(
                name for each in group if each.blame for name in each.blame.looks_like
            )
            likeness = f"; looks like {', '.join(known)}" if known else ""
            yield f"{heading} {self._where(_parse(each.mode for each in group))}{likeness}"

    def _where(self, modes: set[Mode]) -> str:
        # The programs run in different sets of modes.
        return (
            ", ".join(map(str, sorted(modes, key=lambda mode: mode.rank)))
            if len(modes) < 5
            else super()._where(modes)
        )


def _parse(names: Iterable[str]) -> set[Mode]:
    return {Mode.parse(name) for name in names}


def finding(headline: str, details: Iterable[str] = ()) -> str:
    """A piece of a failure's message."""
    return "\n".join([headline, *(textwrap.indent(line, "  ") for line in details)])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")

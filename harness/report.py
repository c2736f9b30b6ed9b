"""Results as plain data."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.modes import EAGER, Mode, describe

KINDS = (
    "crash",
    "output",
    "mutation",
    "metadata",
    "aliasing",
    "gradient",
    "contract",
    "expectation",
    "golden",
)
# With only these kinds of failure, a cell still computed what eager did.
KINDS_WITH_RIGHT_VALUES = ("expectation", "golden")

NO_COMPILER = (
    "No working C++ compiler was found, and Inductor needs one to build CPU kernels.\n"
    "  Install g++ or clang++, or set CXX to its path.\n"
    '  The aot_eager modes run without one: pytest -k aot_eager, or modes="aot_eager".'
)


@dataclass(frozen=True)
class Failure:
    """One kind of difference in one mode. In `message`, details are indented under findings."""

    mode: str
    kind: str
    message: str

    def __str__(self) -> str:
        return f"[{self.kind}] {self.message}"

    @property
    def is_verdict(self) -> bool:
        """False if the case or the machine is at fault, so that the mode was not judged."""
        return self.mode != EAGER and self.message != NO_COMPILER

    @property
    def likeness(self) -> tuple[str, str]:
        """Equal for failures that a reader needs to see only once."""
        if self.kind == "golden":
            return self.kind, self.message
        # Details are left out since a wrong read gives other garbage each time.
        return self.kind, re.sub(r"(?m)^ .*\n?", "", self.message)


@dataclass(repr=False)
class Report:
    """What `check` found. The dictionaries are keyed by mode name."""

    modes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)
    graphs: dict[str, dict[str, str]] = field(default_factory=dict)
    logs: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        # Otherwise `assert check(...)` would always pass.
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            known = len({failure.mode for failure in self.known})
            passed = f"{count(len(self.modes) - known, 'mode')} passed"
            return f"{passed}, {known} failed as known" if known else passed
        alike: dict[tuple[str, str], list[Failure]] = {}
        for failure in self.failures:
            alike.setdefault(failure.likeness, []).append(failure)
        return "\n".join(self._explain(group) for group in alike.values())

    def _explain(self, group: list[Failure]) -> str:
        first = group[0]
        if first.mode == EAGER:
            return str(first)
        where = describe(_parse(failure.mode for failure in group), _parse(self.modes))
        return f'{first}\n  fails in: {where}\n  rerun with: modes="{first.mode}"'


def _parse(names: Iterable[str]) -> set[Mode]:
    return {Mode.parse(name) for name in names}


def finding(headline: str, details: Iterable[str] = ()) -> str:
    """A piece of a failure's message."""
    return "\n".join([headline, *(textwrap.indent(line, "  ") for line in details)])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")

"""A fault as data, and the `Failure` that users read."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from harness.model.modes import EAGER, Mode

# The compiled code did not do what eager does.
WRONG_KINDS = ("crash", "output", "mutation", "metadata", "aliasing", "gradient")
# With only these kinds of failure, a cell still computed what eager did.
KINDS_WITH_RIGHT_VALUES = ("expectation", "golden", "unchecked")
# Eager itself is wrong, so they fail every mode of a case alike.
EAGER_KINDS = ("contract", "reference")
KINDS = (*EAGER_KINDS, *WRONG_KINDS, *KINDS_WITH_RIGHT_VALUES)  # Worst first.

# "compiler" includes the user's passes and backend. With "setup", the machine or a setting kept the
# mode from being tested; with "harness", it has raised, or cannot work on this torch at all.
AtFault = Literal["compiler", "op", "case", "setup", "harness"]

# The codes that a run's summary tells apart. The others stand with the checks that give them.
NO_CXX_COMPILER, BUG_IS_GONE = "no_cxx_compiler", "bug_is_gone"

DIED, OUT_OF_STEP = "died", "out_of_step"
EAGER_RAISED, NOT_REFUSED = "eager_raised", "not_refused"  # With the second, compiled code did not.
_FINDINGS_SHOWN = 8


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


@dataclass(frozen=True)
class Depth:
    """One checkpoint of a call. Its figures are shares of the norm of eager's values."""

    module: str
    distance: float
    noise: float  # As estimated.
    is_first_wrong: bool


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong. `headline`, `details` and `remedy` are only ever printed."""

    kind: str
    code: str  # Which check made it.
    headline: str
    details: Sequence[str] = ()
    remedy: str = ""
    at_fault: AtFault = "compiler"
    subject: str = ""  # A value's path, an exception's class, an expectation or a stage.
    observed: str = ""  # What was there instead, where that tells two faults apart.
    op: str = ""  # The one that breaks its contract.
    call: int = 0
    partner: str = ""  # For aliasing, what the subject shares memory with.
    bounds: Sequence[float] = (0, 0)  # The rtol and atol that the values exceed.
    element: Sequence[int] | None = None  # Where they hold for this one alone.
    writes: Writes | None = None
    ranks: Sequence[int] = ()  # Those that show it. The details are the first one's.
    module: str = ""  # The path of the one in which values first go wrong.
    depths: tuple[Depth, ...] = ()
    stretch: Sequence[tuple[str, str, int]] = ()  # The module, file and line of each of its ops.
    changed: Sequence[str] = ()  # The Python values that differ from when its graph was traced.
    variants: Sequence[str] = ()  # In an audit, the words of those that show it.

    def __str__(self) -> str:
        remedy = [f"remedy: {self.remedy}"] if self.remedy else []
        where = f"On rank{'s' if self.ranks[1:] else ''} {', '.join(map(str, self.ranks))}: "
        return paragraph((where if self.ranks else "") + self.headline, [*self.details, *remedy])

    @property
    def is_verdict(self) -> bool:
        """Whether the mode was really tested. If not, no known bug can excuse the finding."""
        return self.at_fault in ("compiler", "op")

    @property
    def is_miscompile(self) -> bool:
        return self.is_verdict and self.kind in WRONG_KINDS

    @property
    def identity(self) -> Hashable:
        """A key that is equal for the same fault in another mode.

        It leaves out the values that differ, since a wrong read gives other garbage each time.
        """
        return self.kind, self.code, self.op, self.subject, self.observed, self.call, self.partner


@dataclass(frozen=True)
class Blame:
    """Where a failure comes from. docs/blame.md lists the stages."""

    stage: str
    culprit: str = ""  # The name of the pass, or the op whose lowering is wrong.
    looks_like: tuple[str, ...] = ()  # Names in the catalogue of torch's bugs.
    reproducer: str = ""  # The path of a script that was seen to fail.
    module: str | None = None  # The path of the one in which values first go wrong.
    minimal: str | None = None  # The path of a shrunk script that stands alone.


@dataclass(frozen=True)
class Failure:
    """The findings of one kind in one mode, with the message that explains them."""

    mode: str
    kind: str
    message: str
    blame: Blame | None = None
    findings: Sequence[Finding] = field(default=(), compare=False, repr=False)
    label: str = field(default="", compare=False, repr=False)  # Which params, or which call.
    use: str = field(default="", compare=False, repr=False)  # In an audit, the op and its use.

    @classmethod
    def of(cls, findings: Sequence[Finding], mode: Mode | str = EAGER) -> Failure:
        texts = list(map(str, findings))
        if len(texts) > _FINDINGS_SHOWN:
            texts[_FINDINGS_SHOWN:] = [f"and {len(texts) - _FINDINGS_SHOWN} more"]
        is_of_mode = findings[0].at_fault in ("compiler", "setup")
        name = str(mode) if is_of_mode else EAGER
        return cls(name, findings[0].kind, "\n".join(texts), None, tuple(findings))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Failure:
        """The inverse of `dataclasses.asdict`."""
        findings = [
            Finding(
                **each
                | {"writes": each["writes"] and Writes(**each["writes"])}
                | {"depths": tuple(Depth(**x) for x in each["depths"])}
            )
            for each in data["findings"]
        ]
        blame = data["blame"] and Blame(**data["blame"])
        return cls(**{**data, "blame": blame, "findings": findings})

    def __str__(self) -> str:
        return f"[{self.kind}] {self.message}"

    @property
    def is_internal(self) -> bool:
        return any(each.at_fault == "harness" for each in self.findings)

    def labelled(self, label: str) -> Failure:
        return replace(self, message=label_prefix(label) + self.message, label=label)

    def followed_by(self, *texts: object) -> Failure:
        return replace(self, message="\n".join([self.message, *map(str, texts)]))

    @property
    def identity(self) -> Hashable:
        """A key that is equal for failures that a reader needs to see only once."""
        blamed = self.blame and (self.blame.stage, self.blame.culprit, *self.blame.looks_like)
        return self.label, self.use, tuple(each.identity for each in self.findings), blamed


def failures_by_kind(findings: Sequence[Finding], mode: Mode) -> list[Failure]:
    groups = ([each for each in findings if each.kind == kind] for kind in KINDS)
    return [Failure.of(group, mode) for group in groups if group]


def add_failures(found: list[Failure], new: Iterable[Failure], label: str) -> None:
    """Adds the new ones under a label. Those of eager recur in each mode, and are added once."""
    for failure in (each.labelled(label) for each in new):
        if failure.mode != EAGER or failure.identity not in (each.identity for each in found):
            found.append(failure)


def label_prefix(label: str) -> str:
    return f"With {label}: " if label else ""


def paragraph(headline: str, details: Iterable[str] = ()) -> str:
    return "\n".join([headline, *(textwrap.indent(line, "  ") for line in details)])


def module_of(findings: Iterable[Finding]) -> str | None:
    return next((each.module for each in findings if each.module), None)

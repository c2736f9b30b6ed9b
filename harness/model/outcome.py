"""`Outcome`: how a trial or a check has ended."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Generic

from harness.model.errors import DeclarationError
from harness.model.findings import Finding
from harness.model.raising import InternalError, internal_finding
from harness.model.unchecked import Unchecked

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _T = TypeVar("_T", default=None)
else:
    from typing import TypeVar

    _T = TypeVar("_T")


class Status(Enum):
    PASSED = auto()
    FINDINGS = auto()
    REFUSED = auto()  # The user's code does not take the call, which is no fault.
    NOT_CHECKED = auto()  # It could not be run here.
    DIED = auto()
    INTERNAL_ERROR = auto()


@dataclass
class Outcome(Generic[_T]):
    """What was found and what was left out, or the `reason` why there is no verdict."""

    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    value: _T | None = None  # What else the task has learnt.
    reason: str = ""
    ending: Status | None = None  # Unless it ran to its end.

    @classmethod
    def refused(cls, reason: object) -> Outcome[Any]:
        return Outcome(reason=str(reason), ending=Status.REFUSED)

    @classmethod
    def not_checked(cls, reason: str) -> Outcome[Any]:
        return Outcome(reason=reason, ending=Status.NOT_CHECKED)

    @property
    def status(self) -> Status:
        return self.ending or (Status.FINDINGS if self.findings else Status.PASSED)

    def add(self, other: Outcome[Any]) -> None:
        self.findings += other.findings
        self.unchecked += other.unchecked
        self.notes += other.notes


def attempt(task: Callable[[], Outcome[_T]]) -> Outcome[_T]:
    """Runs the task. This is the one place where an exception of the harness becomes a result."""
    try:
        return task()
    except DeclarationError:
        raise
    except (Exception, InternalError) as error:
        return Outcome([internal_finding(error)], ending=Status.INTERNAL_ERROR)

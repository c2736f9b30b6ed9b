"""`Consensus`: makes each decision on which it depends whether a subject runs again."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TypeVar

from harness.model.findings import Finding

_T = TypeVar("_T")
_Item = TypeVar("_Item", bound=Hashable)


class Rerunnable(Protocol):
    def make(self, number: int, faithful: bool) -> None:
        """Makes that rerun."""


@dataclass(frozen=True)
class Stop:
    """An exception that ends a run, and where it was raised."""

    error: Exception
    phase: str
    call: int


class FindingError(RuntimeError):
    """Ends a run for a reason that is a finding already."""

    def __init__(self, message: str, finding: Finding) -> None:
        super().__init__(message)
        self.finding = finding


class Consensus:
    """Goes by this process's own data. A subject that several run together has a subclass."""

    is_shared = False
    index = 0  # Of this process, among those that run the subject.
    size = 1

    def any(self, value: object) -> bool:
        return bool(value)

    def first(self, value: _T) -> _T:
        """Returns the first value that is not empty."""
        return value

    def pooled(self, items: Iterable[_Item]) -> list[_Item]:
        """Returns the items that anyone has, each once."""
        return list(dict.fromkeys(items))

    def common(self, items: Iterable[_Item]) -> list[_Item]:
        """Returns the items that everyone has."""
        return list(items)

    def findings(self, own: Iterable[Finding]) -> list[Finding]:
        """Returns everyone's findings, each once."""
        return list(own)

    def result(self, own: _T, found: Sequence[Finding]) -> _T:
        """Returns one result for a cell, in which `found` are everyone's findings."""
        return own

    def where_it_shows(self, finding: Finding, task: Callable[[], _T]) -> _T:
        """Runs the task in one process that has the finding, and returns its result to all."""
        return task()

    def stop(self, error: BaseException | None, phase: str, call: int) -> Stop | None:
        """Ends a run, and returns what must be raised in the place of `error`, if anything."""
        return None

    def unwaited(self, values: Mapping[str, object]) -> set[str]:
        """Waits for what is still being written, and returns the paths of those values."""
        return set()

    def voting_on(self, *reruns: Rerunnable) -> AbstractContextManager[object]:
        """Returns the context in which `rerun` may be asked for these."""
        return nullcontext()

    def rerun(self, reruns: Rerunnable, number: int, faithful: bool) -> None:
        reruns.make(number, faithful)


ALONE = Consensus()

"""Tells the user's exceptions, which are evidence, from the harness's own, which fail the run.

Call the user's code under `users_code`, and catch `UserCodeError` alone. All else reaches a way in,
which reports it as an internal error.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from harness.model.errors import first_line, show_frames
from harness.model.findings import Finding
from harness.model.moved_names import raise_if_moved, unsupported

_T = TypeVar("_T")
_FRAMES = 12


class UserCodeError(Exception):
    """The user's code raised `error`."""

    def __init__(self, error: Exception) -> None:
        super().__init__(first_line(error))
        self.error = error


class InternalError(BaseException):
    """The harness itself raised. It is no `Exception`, so that no handler on its way stops it."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


@contextmanager
def users_code(kind: type[UserCodeError] = UserCodeError) -> Iterator[None]:
    """Marks code that is the user's, or torch's on their behalf."""
    try:
        yield
    except UserCodeError:
        raise
    except Exception as error:
        raise_if_moved(error)
        raise kind(error) from error


@contextmanager
def harness_code() -> Iterator[None]:
    """Marks code of the harness that runs inside the user's."""
    try:
        yield
    except UserCodeError:
        raise
    except Exception as error:
        raise InternalError(internal_finding(error)) from error


def run_hook(hook: Callable[[Callable[..., Any]], _T], proceed: Callable[..., Any]) -> _T:
    """Calls a hook that stands around the user's code, and lets out only what `proceed` raises."""
    passing: list[int] = []  # Ids, since an exception would keep its frames alive.

    def users(*args: Any) -> Any:
        try:
            return proceed(*args)
        except Exception as error:
            passing.append(id(error))
            raise

    try:
        return hook(users)
    except Exception as error:
        if id(error) in passing[-1:]:
            raise
        raise InternalError(internal_finding(error)) from error


def internal_finding(error: BaseException) -> Finding:
    """Makes the finding, with the traceback, of an exception that is nobody's but the harness's."""
    if isinstance(error, InternalError):
        return error.finding
    if moved := unsupported(error):
        return Finding("crash", "unsupported_torch", str(moved), at_fault="harness")
    said = first_line(error)
    details = [
        "Neither your code nor the compiler is at fault, and this is no pass. Please report it.",
        "Traceback (innermost frames):",
        *show_frames(traceback.extract_tb(error.__traceback__)[-_FRAMES:]),
    ]
    headline = f"Internal error of the harness: {said}"
    return Finding("crash", "internal_error", headline, details, at_fault="harness", observed=said)

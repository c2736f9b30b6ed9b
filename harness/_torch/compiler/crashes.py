"""Reading the exceptions that the compiler raises."""

from __future__ import annotations

from collections.abc import Iterator

from torch._dynamo.exc import Unsupported
from torch._inductor.exc import InvalidCxxCompiler


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps, outermost first."""
    seen: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and not any(current is earlier for earlier in seen):
        seen.append(current)
        yield current
        current = getattr(current, "inner_exception", None) or current.__cause__


def unwrapped(error: BaseException) -> BaseException:
    """The backend's own error, without the wrappers that Dynamo and Inductor put around it."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def lacks_compiler(error: BaseException) -> bool:
    return any(
        isinstance(cause, InvalidCxxCompiler) or "InvalidCxxCompiler" in str(cause)
        for cause in causes(error)
    )


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, Unsupported)

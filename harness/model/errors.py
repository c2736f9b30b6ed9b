"""Mistakes in what a user declared, and the line that made them."""

import difflib
import functools
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from harness.system.origins import Origin, origin_of_file

_P = ParamSpec("_P")
_R = TypeVar("_R")


class NotApplicableError(Exception):
    """The case cannot run in this mode, by nobody's fault. The message is a sentence."""


class DeclarationError(ValueError):
    """An op, a case or an option is declared wrongly."""


@dataclass(frozen=True)
class Location:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{display_path(Path(self.file))}:{self.line}"

    def annotate(self, message: str) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self}: {message}" + (f"\n    {source}" if source else "")


def show_frames(frames: Iterable[traceback.FrameSummary]) -> list[str]:
    return [Location(at.filename, at.lineno or 0).annotate(f"in {at.name}") for at in frames]


def display_path(path: Path) -> str:
    with suppress(ValueError):
        path = path.relative_to(Path.cwd())
    return path.as_posix()


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0].removesuffix(":")


def user_location() -> Location:
    """The innermost line outside the harness that is running."""
    frame = inspect.currentframe()
    while frame and origin_of_file(frame.f_code.co_filename) is Origin.HARNESS:
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else Location("?", 0)


def points_at_user(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Gives a public function's DeclarationErrors the caller's line, and no inner traceback."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        __tracebackhide__ = True
        try:
            _check_call(function, args, kwargs)
            return function(*args, **kwargs)
        except DeclarationError as error:
            message = str(error)
        raise DeclarationError(user_location().annotate(message))

    return wrapper


def _check_call(
    function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise DeclarationError(f"{function.__name__}(): {error}.") from None


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""

"""Carries an exception of a program's signal handler past the harness's own work.

Python runs a handler wherever the main thread stands. It still runs at once, but what it raises is
kept until the work has been wound up, so that it is neither swallowed nor taken for a fault.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

_NUMBERS = sorted(_signal.valid_signals())
_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)
_SIGACTION_BYTES = 256  # More than any system's.
_Context = Callable[[], AbstractContextManager[object]]


class Interrupted(BaseException):
    """Ends the harness's work, since a handler has raised."""


class HandlerWaits(BaseException):
    """Ends work that a handler must not see."""


@dataclass
class _Hold:
    around_handler: _Context
    raised: BaseException | None = None
    defers: bool = True
    thrown: BaseException | None = None  # Into the program's own code, which may catch it.
    runs: int | None = None  # Of handlers. None if there is no handler.
    postponed: list[Callable[[], None]] | None = None  # While handlers must wait.


_holds: list[_Hold] = []  # At most one, the main thread's.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_holds.clear)


@dataclass(frozen=True)
class _StandIn:
    handler: Callable[..., object]

    def __call__(self, number: int, frame: object) -> None:
        if not _holds:  # The program has asked for its handler meanwhile, and got this.
            self.handler(number, frame)
            return
        hold = _holds[0]
        if hold.postponed is not None:
            hold.postponed.append(lambda: self(number, frame))
            return
        hold.runs = (hold.runs or 0) + 1
        try:
            with hold.around_handler() if hold.defers else nullcontext():
                self.handler(number, frame)
        except BaseException as error:
            if not hold.defers:
                hold.thrown = error
                raise
            hold.raised = hold.raised or error


def handler_runs() -> int | None:
    """Returns how often one has run inside `holding_signals`; None if none can."""
    return _holds[0].runs if _holds else None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def holding_signals(around_handler: _Context) -> Iterator[None]:
    """Raises, on exit, what a handler has raised inside."""
    if not _is_main_thread():
        yield
        return
    if _holds:
        with _deferring(_holds[0], True):
            yield
        if _holds and not _holds[0].defers:
            stop_if_interrupted()
        return
    # KeyboardInterrupt passes the harness's code by itself.
    own = {
        number: _StandIn(handler)
        for number in _NUMBERS
        if callable(handler := _signal.getsignal(number))
        and handler is not _signal.default_int_handler
    }
    hold = _Hold(around_handler, runs=0 if own else None)
    try:
        _holds.append(hold)
        for number, stand_in in own.items():
            _replace_handler(number, stand_in)
        yield
    except Interrupted:
        pass
    finally:
        try:
            for number, stand_in in own.items():
                if _signal.getsignal(number) is stand_in:
                    _replace_handler(number, stand_in.handler)
        finally:
            _holds.clear()
        if hold.raised:
            raise hold.raised from hold.raised.__cause__


def _replace_handler(number: int, handler: Any) -> None:
    """Leaves the system's own entry as it is, with its flags and any handler of native code."""
    entry = ctypes.create_string_buffer(_SIGACTION_BYTES)
    if _LIBC:
        _LIBC.sigaction(number, None, entry)
    _signal.signal(number, handler)
    if _LIBC:
        _LIBC.sigaction(number, entry, None)


def stop_if_interrupted() -> None:
    if _holds and _is_main_thread():
        if _holds[0].raised:
            raise Interrupted
        if _holds[0].postponed:
            raise HandlerWaits


@contextmanager
def postponing_handlers() -> Iterator[None]:
    """Marks work during which the program's objects are not as it has left them.

    A signal ends that work with `HandlerWaits`, and then its handler runs.
    """
    if not (_holds and _is_main_thread()):
        yield
        return
    hold, waiting = _holds[0], list[Callable[[], None]]()
    try:
        hold.postponed = waiting
        yield
    finally:
        hold.postponed = None
        for each in waiting:
            each()


@contextmanager
def interruptible() -> Iterator[None]:
    """Marks the program's own code, which a handler's exception must end at once."""
    if not (_holds and _is_main_thread()):
        yield
        return
    stop_if_interrupted()
    hold = _holds[0]
    try:
        with _deferring(hold, False):
            yield
    except BaseException as error:
        if hold.thrown and hold.thrown in (error, error.__cause__):
            hold.raised = hold.thrown
            raise Interrupted from None
        raise


@contextmanager
def _deferring(hold: _Hold, defers: bool) -> Iterator[None]:
    earlier, hold.defers = hold.defers, defers
    try:
        yield
    finally:
        hold.defers = earlier

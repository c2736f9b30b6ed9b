"""Keeps Python's memory management out of the way: torch's objects alone take 0.3 s to walk."""

import atexit
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")
_FROZEN_AT_START = 10_000  # Python itself freezes a few hundred objects.
_YOUNG_OBJECTS = 100_000
_CELLS_PER_FULL_COLLECTION = 100
_cells = itertools.count(1)


@contextmanager
def not_collecting() -> Iterator[None]:
    """Pauses the collector for imports and parsing, which make many objects and little garbage."""
    if not gc.isenabled() or _is_frozen():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # With the next line, makes them old without looking at them.
        gc.unfreeze()
        gc.enable()


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    if _is_frozen():
        yield
        return
    gc.freeze()
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
        gc.collect()
        gc.unfreeze()
        # What outlives its cell has been frozen, and so never counts towards Python's own.
        if next(_cells) % _CELLS_PER_FULL_COLLECTION == 0:
            gc.collect()


@functools.cache
def exit_without_collecting() -> None:
    """Lets the process end without the seconds that Python spends on freeing torch's modules."""
    atexit.register(_before_exit)


def _before_exit() -> None:
    # A library built with nanobind, such as a newer Triton, would list its objects as leaked.
    if any(each.__module__ == "nanobind" for each in object.__subclasses__()):
        gc.unfreeze()
    else:
        gc.freeze()


def _is_frozen() -> bool:
    """Whether someone else has frozen the heap."""
    return gc.get_freeze_count() > _FROZEN_AT_START


def with_room_for_frames(task: Callable[[], _T]) -> _T:
    """CPython maps and unmaps a block of its stack at each call that crosses the block's end.

    The compiler's recursion does so 700 times a cell. This frame is just over 1 MiB, so it gets a
    block of 2 MiB, in which all the others fit.
    """
    return task()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=1 << 17)

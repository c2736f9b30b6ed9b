"""Keeps Python's memory management out of the way: torch's objects alone take 0.3 s to walk.

The savings are shares of the benchmark's CPU time, from `./nox -s bench -- savings`.
"""

import atexit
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
    """Pauses the collector for imports and parsing, which make little garbage. It saves 4.5%."""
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
    """Hides all that was there before a cell from the collector. It saves 6%."""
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


def stop_collecting() -> None:
    """Spares a process that is about to end the last collections. It saves 12%."""
    gc.freeze()
    # A library built with nanobind, such as a newer Triton, would list its objects as leaked.
    if any(each.__module__ == "nanobind" for each in object.__subclasses__()):
        atexit.register(gc.unfreeze)


def _is_frozen() -> bool:
    """Whether someone else has frozen the heap."""
    return gc.get_freeze_count() > _FROZEN_AT_START


def with_room_for_frames(task: Callable[[], _T]) -> _T:
    """Runs the task in one large block of Python's stack. It saves 3%.

    CPython maps and unmaps a block at each call that crosses the block's end, 700 times in a
    compile. This frame is just over 1 MiB, so it gets a block of 2 MiB, in which the others fit.
    """
    return task()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=1 << 17)

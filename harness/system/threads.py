"""Work that shares its process with a program's other threads."""

import concurrent.futures.thread
import os
import sys
import threading
import time
import traceback
import types
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from harness.system.origins import Origin, origin_of_file
from harness.system.signals import handler_runs

OWN_THREAD = "torch-op-harness"  # The name of those that the harness starts.
_POOL_WORKER = concurrent.futures.thread._worker.__code__  # noqa: SLF001


class OtherThreads:
    """Tells whether another Python thread, or a signal's handler, has run since this was made."""

    def __init__(self) -> None:
        self._clocks = _clocks()

    @property
    def exist(self) -> bool:
        return bool(self._clocks)

    def have_run(self) -> bool:
        now = _clocks()
        return now != self._clocks or None in now.values()


def threads_running(codes: Iterable[types.CodeType]) -> bool:
    """Returns whether another thread may use the objects that this code uses.

    That leaves out an idle pool, and the threads that other libraries keep for themselves.
    """
    files = {each.co_filename for each in codes}
    packages = {_package(each) for each in files if origin_of_file(each) is Origin.INSTALLED}
    own = {x.ident for x in threading.enumerate() if x.name == OWN_THREAD} | {threading.get_ident()}
    for thread, frame in sys._current_frames().items():  # noqa: SLF001
        if thread in own or frame.f_code is _POOL_WORKER:
            continue
        stack = {each.f_code.co_filename for each, _ in traceback.walk_stack(frame)}
        origins = {origin_of_file(each) for each in stack if not each.startswith("<")}
        if (
            Origin.USER in origins
            or origins == {Origin.PYTHON}
            or packages & {*map(_package, stack)}
        ):
            return True
    return False


def _package(file: str) -> str:
    return file.rpartition(f"-packages{os.sep}")[2].partition(os.sep)[0]


def _clocks() -> dict[int, int | None]:
    here = threading.current_thread()
    others = (x for x in threading.enumerate() if x is not here and x.name != OWN_THREAD)
    clocks = {each.native_id: _clock(each.native_id) for each in others if each.native_id}
    return clocks if (runs := handler_runs()) is None else clocks | {0: runs}


def _clock(thread: int) -> int | None:
    # This is Linux's id of a thread's clock. `pthread_getcpuclockid` may crash if it has ended.
    with suppress(OSError):
        return time.clock_gettime_ns(~thread << 3 | 6) if sys.platform == "linux" else None
    return None


class _InThisThread:
    """Stands for the pattern of a filter."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _: object) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    """Unlike `catch_warnings`, it leaves those of other threads alone."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _InThisThread(), Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)

"""What all the watched graphs of a process share."""

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from harness._torch.isolation import is_isolated
from harness._torch.ops.interception import without_modes
from harness.model.watch_options import WatchOptions
from harness.results.baseline import Baseline
from harness.results.graph_record import GraphRecord
from harness.results.journal import Journal
from harness.system.signals import holding_signals, stop_if_interrupted
from harness.watching.internal_errors import reporting_internal_errors
from harness.watching.kernels import Kernels

# Watches a program within so many MiB, and returns what it has seen.
WatchOnce = Callable[[Callable[[], None], int], list[GraphRecord]]
SAYS_AFTER = 5  # Seconds, for which a check may hold the program up in silence.
_LOOK_EVERY = 0.1  # Seconds.


class ProcessState:
    def __init__(self, options: WatchOptions) -> None:
        self.options, self.journal = options, Journal(Path(options.folder))
        self.kernels = Kernels(self.journal.folder, self.tick)
        # The checked calls that wait for a backward pass, with the bytes that each has copied.
        self.waiting: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.has_ended = False
        self.watch_once: WatchOnce | None = None  # None in the watch of a second compile.
        self._unsaid: tuple[str, float] | None = None  # What is going on, and since when.
        self._said = ""
        self.start_anew()

    def start_anew(self) -> None:
        """Forgets what a fork has inherited."""
        self.used: dict[str, GraphRecord] = {}
        self.is_exiting = False
        self.counting = threading.RLock()  # It is never held for long.
        self._lock, self._owner = threading.RLock(), 0

    @property
    def is_paused(self) -> bool:
        """Whether what runs now is a twin, or a cell of the harness's own."""
        return self.has_ended or self._owner == threading.get_ident() or is_isolated()

    @functools.cached_property
    def _accepted(self) -> Container[str]:
        return Baseline.read(Path(self.options.baseline)).entries if self.options.baseline else ()

    def accepts(self, entry: str) -> bool:
        return self.options.accepts_all or entry in self._accepted

    @contextmanager
    def busy(self, doing: str) -> Iterator[None]:
        """One thread at a time works for the watch. `doing` is said if that takes long."""
        while not self._lock.acquire(timeout=_LOOK_EVERY):
            stop_if_interrupted()
        earlier, self._owner = self._owner, threading.get_ident()
        try:
            if not earlier:
                self._unsaid = None if doing == self._said else (doing, time.monotonic())
            yield
            self._say_if_long()
        finally:
            try:
                if not earlier:
                    self.kernels.rest()
            finally:
                self._owner = earlier
                self._lock.release()

    def tick(self) -> None:
        """Call it often while busy, where the work can be given up."""
        stop_if_interrupted()
        self._say_if_long()

    def _say_if_long(self) -> None:
        if self._unsaid and time.monotonic() > self._unsaid[1] + SAYS_AFTER:
            doing = self._said = self._unsaid[0]
            self._unsaid = None
            with suppress(OSError, ValueError):  # The program may have closed the stream.
                text = f"harness watch: {doing} takes over {SAYS_AFTER} seconds. The call waits."
                print(text, file=sys.stderr, flush=True)

    def holding_signals(self) -> AbstractContextManager[None]:
        return holding_signals(without_modes)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        with self.holding_signals(), reporting_internal_errors(self.journal):
            yield

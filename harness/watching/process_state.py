"""What all the watched graphs of a process share."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from harness._torch.isolation import is_isolated
from harness.model.watch_options import WatchOptions
from harness.results.graph_record import GraphRecord
from harness.results.journal import Journal
from harness.watching.contract_checker import ContractChecker
from harness.watching.internal_errors import reporting_internal_errors


class ProcessState:
    def __init__(self, options: WatchOptions) -> None:
        self.options, self.journal = options, Journal(Path(options.folder))
        self.contracts = ContractChecker()
        # The checked calls that wait for a backward pass, with the bytes that each has copied.
        self.waiting: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.has_ended = False
        self.used: dict[str, GraphRecord] = {}
        self._lock, self._owner = threading.RLock(), 0

    @property
    def is_paused(self) -> bool:
        """Whether what runs now is a twin, or a cell of the harness's own."""
        return self.has_ended or self._owner == threading.get_ident() or is_isolated()

    @contextmanager
    def busy(self) -> Iterator[None]:
        with self._lock:
            earlier, self._owner = self._owner, threading.get_ident()
            try:
                yield
            finally:
                self._owner = earlier

    def guarded(self) -> AbstractContextManager[None]:
        return reporting_internal_errors(self.journal)

    def start_anew(self) -> None:
        """Forgets what a fork has inherited."""
        self.used, self._lock, self._owner = {}, threading.RLock(), 0

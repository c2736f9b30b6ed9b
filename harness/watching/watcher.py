"""The watch of one process."""

from __future__ import annotations

import functools
import inspect
import multiprocessing.util
import os
import re
import threading
import types
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from harness._torch.compiler.compiler_errors import is_backends_failure, unwrapped
from harness._torch.compiler.frames import Frame, TracedGraph, watching_frame
from harness._torch.compiler.settings import torch_version
from harness._torch.isolation import is_isolated
from harness.checks.expectations.compiles import recompile_reason
from harness.model.errors import Location, first_line
from harness.model.watch_options import GraphRecord, WatchOptions
from harness.system.journal import Journal
from harness.watching.checking import CheckedCall
from harness.watching.contracts import ContractChecker
from harness.watching.graph import WatchedGraph, stand_in
from harness.watching.graph_recorder import GraphRecorder


class Watcher:
    def __init__(self, options: WatchOptions, records_process: bool) -> None:
        """Unless it `records_process`, only what is compiled under `recording` has a golden."""
        self.options, self.journal = options, Journal(options.folder)
        self.contracts = ContractChecker()
        self.waiting: weakref.WeakSet[CheckedCall] = weakref.WeakSet()  # For a backward pass.
        self.has_ended = False
        self._records_process = records_process and options.goldens
        self._recorder: GraphRecorder | None = None
        self._used: dict[str, GraphRecord] = {}
        self._process = 0
        self._lock, self._owner = threading.RLock(), 0
        self._is_compiling = False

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

    def compile(
        self,
        proceed: Callable[[], Any],
        code: types.CodeType,
        variables: Mapping[str, object],
        compile_id: Any,
    ) -> Any:
        if self.is_paused or self._is_compiling:
            return proceed()
        self._adopt_process()
        frame = None
        with ExitStack() as stack:
            try:
                if self._records_process and not self._recorder:
                    self._recorder = GraphRecorder()
                standing = functools.partial(self._stand_in, _unwrapped(code, variables))
                frame = stack.enter_context(watching_frame(code, compile_id, standing))
            except Exception as error:
                self.journal.add({"problem": f"A compile was not watched: {first_line(error)}"})
            self._is_compiling = True
            try:
                return proceed()
            except Exception as error:
                if is_backends_failure(error):  # The program may go on in eager.
                    where = Location(code.co_filename, code.co_firstlineno)
                    self.journal.add(
                        {"problem": f"Compiling {where} raised {first_line(unwrapped(error))}"}
                    )
                raise
            finally:
                self._is_compiling = False
                if frame:
                    self._compiled(frame)

    def _compiled(self, frame: Frame) -> None:
        if frame.breaks:
            self.journal.add({"breaks": frame.breaks})
        if self._recorder:
            self._recorder.add(frame)

    def _stand_in(
        self, code: types.CodeType, traced: TracedGraph, compiled: Callable[..., Any]
    ) -> Callable[..., Any]:
        name, reasons = getattr(code, "co_qualname", code.co_name), traced.frame.recompile_reasons
        if resumed := re.match(r"torch_dynamo_resume_in_(.*?)_at_\d+", code.co_name):
            name = f"{resumed[1]}, after a graph break"
        place = Location(code.co_filename, code.co_firstlineno)
        record = GraphRecord(
            uuid.uuid4().hex,
            name,
            str(place),
            str(traced.frame.compile_id),
            current_test(),
            _process_name(),
            str(torch_version()),
            recompile_reason(reasons[:1]).partition(" # ")[0] if reasons else "",
        )
        return stand_in(WatchedGraph(self, traced, compiled, record))

    def note_use(self, graph: WatchedGraph) -> None:
        self._adopt_process()
        if graph.record.key not in self._used:
            if graph.record.calls:  # A fork has inherited it, and counts for itself.
                counts: dict[str, Any] = {"calls": 0, "checked": 0, "backward_passes": 0}
                graph.record = replace(graph.record, key=uuid.uuid4().hex, failures=[], **counts)
            self._used[graph.record.key] = graph.record

    def _adopt_process(self) -> None:
        if self._process != os.getpid():
            self._process, self._used = os.getpid(), {}
            self._lock, self._owner = threading.RLock(), 0
            # Unlike atexit, this also runs in the children of multiprocessing.
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    @contextmanager
    def recording(self, test: str) -> Iterator[None]:
        """Records a test's graphs. Nothing that was compiled before it may serve it."""
        recorder = self._recorder = GraphRecorder(from_scratch=True)
        try:
            yield
        finally:
            self._recorder = None
            self.journal.add({"golden": recorder.finish(test)})

    def finish(self) -> None:
        if self._recorder and self._records_process:
            self.journal.add({"golden": self._recorder.finish(current_test())})
            self._recorder = None
        for record in self._used.values():
            self.journal.add({"graph": asdict(record)})


def _unwrapped(code: types.CodeType, variables: Mapping[str, object]) -> types.CodeType:
    """The code of the function that a decorator's wrapper stands for."""
    held = (variables.get(name) for name in code.co_freevars)
    called = (each.forward if isinstance(each, torch.nn.Module) else each for each in held)
    inner = [each for each in called if inspect.isfunction(each) or inspect.ismethod(each)]
    is_wrapper = code.co_flags & inspect.CO_VARARGS and len(inner) == 1
    return getattr(inspect.unwrap(inner[0]), "__code__", code) if is_wrapper else code


def current_test() -> str:
    """Child processes inherit it too."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]


def _process_name() -> str:
    group = torch.distributed
    is_rank = group.is_available() and group.is_initialized()
    rank = str(group.get_rank()) if is_rank else os.environ.get("RANK")
    return f"rank {rank}" if rank else ""

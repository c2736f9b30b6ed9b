"""The watch of one process: stands between each compile and the calls of its graph."""

import functools
import inspect
import multiprocessing.util
import os
import re
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from harness._torch.compiler.compiler_errors import is_backends_failure, unwrapped
from harness._torch.compiler.frames import Frame, TracedGraph, watching_frame
from harness._torch.compiler.settings import torch_version
from harness._torch.ops.dispatching import is_tracing
from harness.checks.expectations.compiles import recompile_reason
from harness.model.errors import Location, first_line
from harness.model.modes import WATCH
from harness.model.report import Coverage
from harness.model.watch_options import WatchOptions
from harness.results.graph_record import BREAKS, UNWATCHED, GraphRecord
from harness.watching.checking import CheckedCall
from harness.watching.graph import WatchedGraph
from harness.watching.graph_recorder import GraphRecorder
from harness.watching.process_state import ProcessState


class Watcher:
    def __init__(self, options: WatchOptions, records_process: bool) -> None:
        """Unless it `records_process`, only what is compiled under `recording` has a golden."""
        self.state = ProcessState(options)
        self._records_process = records_process and options.goldens
        self._recorder: GraphRecorder | None = None
        self._process = 0
        self._is_compiling = False

    def compile(
        self,
        proceed: Callable[[], Any],
        code: types.CodeType,
        variables: Mapping[str, object],
        compile_id: Any,
    ) -> Any:
        state, frame = self.state, None
        if state.is_paused or self._is_compiling:
            return proceed()
        with ExitStack() as stack:
            with state.guarded():
                self._adopt_process()
                if self._records_process and not self._recorder:
                    self._recorder = GraphRecorder(state.journal, current_test())
                standing = functools.partial(self._stand_in, _unwrapped(code, variables))
                frame = stack.enter_context(
                    watching_frame(code, compile_id, standing, state.guarded)
                )
            self._is_compiling = True
            try:
                return proceed()
            except Exception as error:
                if is_backends_failure(error):  # The program may go on in eager.
                    where = Location(code.co_filename, code.co_firstlineno)
                    said = f"Compiling {where} raised {first_line(unwrapped(error))}"
                    state.journal.note(UNWATCHED, said, None)
                raise
            finally:
                self._is_compiling = False
                if frame:
                    with state.guarded():
                        self._compiled(frame)

    def _compiled(self, frame: Frame) -> None:
        for place, reason in frame.breaks.items():
            self.state.journal.note(BREAKS, place, reason)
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
            f"{name} ({place})",
            WATCH,
            key=uuid.uuid4().hex,
            ran_on="cpu",
            torch=str(torch_version()),
            place=str(place),
            compile_id=str(traced.frame.compile_id),
            test=current_test(),
            process=_process_name(),
            recompile_reason=recompile_reason(reasons[:1]).partition(" # ")[0] if reasons else "",
        )
        graph = WatchedGraph(self.state, traced, record)

        def watched_graph(*args: object) -> Any:
            frame = inspect.currentframe()
            assert frame and frame.f_back
            caller = frame.f_back  # Dynamo's.
            del frame  # Or it would keep itself, and so the arguments, alive.
            if self.state.is_paused or is_tracing():
                return compiled(*args)
            call = None
            with self.state.guarded():
                self._note_use(graph)
                if chosen := graph.choose(args, caller):
                    call = CheckedCall(graph, *chosen)
            return call.make(compiled, args) if call else compiled(*args)

        return watched_graph

    def _note_use(self, graph: WatchedGraph) -> None:
        self._adopt_process()
        if graph.record.key not in self.state.used:
            if graph.record.calls:  # A fork has inherited it, and counts for itself.
                counts: dict[str, Any] = {"calls": 0, "checked": 0, "backward_passes": 0}
                counts["coverage"] = Coverage()
                graph.record = replace(graph.record, key=uuid.uuid4().hex, failures=[], **counts)
            self.state.used[graph.record.key] = graph.record
            graph.save()

    def _adopt_process(self) -> None:
        if self._process != os.getpid():
            self._process = os.getpid()
            self.state.start_anew()
            # Unlike atexit, this also runs in the children of multiprocessing.
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    @contextmanager
    def recording(self, test: str) -> Iterator[None]:
        """Records a test's graphs. Nothing that was compiled before it may serve it."""
        recorder = self._recorder = GraphRecorder(self.state.journal, test, from_scratch=True)
        try:
            yield
        finally:
            self._recorder = None
            recorder.finish()

    def finish(self) -> None:
        with self.state.guarded():
            if self._recorder and self._records_process:
                self._recorder.finish()
                self._recorder = None
            for record in self.state.used.values():
                self.state.journal.add(record)


def _unwrapped(code: types.CodeType, variables: Mapping[str, object]) -> types.CodeType:
    """The code of the function that a decorator's wrapper stands for."""
    held = (variables.get(name) for name in code.co_freevars)
    called = (each.forward if isinstance(each, torch.nn.Module) else each for each in held)
    inner = [each for each in called if inspect.isfunction(each) or inspect.ismethod(each)]
    is_wrapper = code.co_flags & inspect.CO_VARARGS and len(inner) == 1
    return getattr(inspect.unwrap(inner[0]), "__code__", code) if is_wrapper else code


def current_test() -> str:
    """Returns the id of the test that is running, which child processes inherit."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]


def _process_name() -> str:
    group = torch.distributed
    is_rank = group.is_available() and group.is_initialized()
    rank = str(group.get_rank()) if is_rank else os.environ.get("RANK")
    return f"rank {rank}" if rank else ""

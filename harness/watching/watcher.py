"""The watch of one process: stands between each compile and the calls of its graph."""

import inspect
import multiprocessing.util
import os
import re
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from harness._torch.call_context import is_capturing
from harness._torch.compiler.compiler_errors import is_backends_failure, unwrapped
from harness._torch.compiler.frames import watching_frame
from harness._torch.compiler.settings import torch_version
from harness._torch.compiler.traced_graph import Frame, TracedGraph
from harness._torch.ops.dispatching import is_tracing
from harness.checks.expectations.compiles import recompile_reason
from harness.model.errors import Location, first_line
from harness.model.modes import WATCH
from harness.model.report import Coverage
from harness.model.unchecked import Unchecked
from harness.model.watch_options import WatchOptions
from harness.results.graph_record import BREAKS, UNWATCHED, GraphRecord
from harness.watching.checking import CheckedCall
from harness.watching.choosing import Chooser
from harness.watching.graph import WatchedGraph
from harness.watching.graph_recorder import GraphRecorder
from harness.watching.process_state import ProcessState
from harness.watching.this_thread import this_thread

Compiled = Callable[..., Any]
_Scope = Mapping[str, Any]


class Watcher:
    def __init__(self, options: WatchOptions, records_process: bool) -> None:
        """Unless it `records_process`, only what is compiled under `recording` has a golden."""
        self.state = ProcessState(options)
        self._records_process = records_process and options.goldens
        self._recorder: GraphRecorder | None = None
        self._process = 0

    @property
    def is_idle(self) -> bool:
        """Whether what this thread does now is no call of the program's."""
        return self.state.is_paused or this_thread.is_compiling or is_tracing()

    def compile(
        self,
        proceed: Callable[[], Any],
        code: types.CodeType,
        scope: dict[str, Any],
        variables: _Scope,
        compile_id: Any,
    ) -> Any:
        """Stands around Dynamo's compile of a frame."""
        if self.state.is_paused or this_thread.is_compiling:
            return proceed()
        named = _unwrapped(code, scope, variables)

        def stand_in(traced: TracedGraph, compiled: Compiled) -> Compiled:
            graph = self.new_graph(*named, traced.frame, traced.ops)
            return self.stand_in(
                Chooser(graph, traced.frame, traced, lambda: scope, True), compiled
            )

        with self.compiling(code, named, compile_id, stand_in):
            return proceed()

    @contextmanager
    def compiling(
        self,
        code: types.CodeType,
        named: tuple[types.CodeType, str],
        compile_id: Any,
        stand_in: Callable[[TracedGraph, Compiled], Compiled],
    ) -> Iterator[None]:
        state, frame = self.state, None
        with ExitStack() as stack:
            with state.guarded():
                self._adopt_process()
                if self._records_process and not self._recorder and compile_id is not None:
                    self._recorder = GraphRecorder(state.journal, current_test())
                watching = watching_frame(code, compile_id, stand_in, state.guarded)
                frame = stack.enter_context(watching)
            this_thread.is_compiling = True
            try:
                yield
            except Exception as error:
                if is_backends_failure(error):  # The program may go on in eager.
                    where = Location(code.co_filename, code.co_firstlineno)
                    said = f"Compiling {where} raised {first_line(unwrapped(error))}"
                    state.journal.note(UNWATCHED, said, _qualified(*named))
                raise
            finally:
                this_thread.is_compiling = False
                if frame:
                    with state.guarded():
                        self._compiled(frame)

    def _compiled(self, frame: Frame) -> None:
        for place, reason in frame.breaks.items():
            self.state.journal.note(BREAKS, place, reason)
        if self._recorder and frame.compile_id is not None:
            self._recorder.add(frame)

    def with_caches(self) -> AbstractContextManager[None]:
        """For a compile that may be saved, which takes its artifact from them."""
        return self._recorder.with_caches() if self._recorder else nullcontext()

    def new_graph(self, code: types.CodeType, module: str, frame: Frame, ops: int) -> WatchedGraph:
        name, reasons = _name_of(code), frame.recompile_reasons
        if code.co_name.startswith(_RESUME):
            name += ", after a graph break"
        graph = self.graph_called(name, Location(code.co_filename, code.co_firstlineno), ops)
        graph.record.function = _qualified(code, module)
        graph.record.qualname = _name_of(code)
        graph.record.compile_id = "" if frame.compile_id is None else str(frame.compile_id)
        if reasons:
            graph.record.recompile_reason = recompile_reason(reasons[:1]).partition(" # ")[0]
        return graph

    def graph_called(self, name: str, place: Location | None, ops: int) -> WatchedGraph:
        record = GraphRecord(
            f"{name} ({place})" if place else name,
            WATCH,
            key=uuid.uuid4().hex,
            ran_on="cpu",
            torch=str(torch_version()),
            function=name,
            qualname=name,
            ops=ops,
            place=str(place or ""),
            compile_id="",
            test=current_test(),
            process=_process_name(),
        )
        return WatchedGraph(self.state, record)

    def stand_in(self, chooser: Chooser, compiled: Compiled, is_a_piece: bool = False) -> Compiled:
        """If it `is_a_piece`, a call of it is left to the watched graph that makes it, if any."""
        state, graph = self.state, chooser.graph

        def watched_graph(*args: object) -> Any:
            frame = inspect.currentframe()
            assert frame and frame.f_back
            caller = frame.f_back  # Dynamo's.
            del frame  # Or it would keep itself, and so the arguments, alive.
            if answer := this_thread.answer:
                return answer(args)
            if self.is_idle or (is_a_piece and this_thread.depth):
                return compiled(*args)
            this_thread.depth += 1
            try:
                with state.holding_signals():
                    choice = None
                    with state.guarded():
                        index = self.count_call(graph)
                        choice = None if is_capturing() else chooser.choose(args, caller, index)
                    if choice:
                        return CheckedCall(graph, choice).make(compiled, args)
                return compiled(*args)
            finally:
                this_thread.depth -= 1

        return watched_graph

    def count_call(self, graph: WatchedGraph) -> int:
        self.note_use(graph)
        return graph.count_call()

    def note_use(self, graph: WatchedGraph) -> None:
        self._adopt_process()
        if graph.record.key in self.state.used:
            return
        with self.state.counting:
            if graph.record.calls and graph.record.key not in self.state.used:
                # A fork has inherited it, and counts for itself.
                counts: dict[str, Any] = {"calls": 0, "checked": 0, "backward_passes": 0}
                counts |= {"coverage": Coverage(), "open_checks": 0, "traced_calls": 0}
                graph.record = replace(graph.record, key=uuid.uuid4().hex, failures=[], **counts)
            self.state.used[graph.record.key] = graph.record
            graph.save()

    def _adopt_process(self) -> None:
        if self._process != os.getpid():
            if self._process:
                self.state.start_anew()
            self._process = os.getpid()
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
            with self.state.counting:
                self.state.is_exiting = True
                for record in self.state.used.values():
                    if record.open_checks:  # That of a daemon thread, whose call is dropped too.
                        record.open_checks = 0
                        record.unchecked.append(Unchecked("signal", "The program left in a check."))
                    self.state.journal.add(record)


_RESUME = "torch_dynamo_resume_in_"


def _name_of(code: types.CodeType) -> str:
    name = getattr(code, "co_qualname", code.co_name)
    return re.sub(rf"(?:{_RESUME})+(.*?)(_at_\d+)+$", r"\1", name)


def _qualified(code: types.CodeType, module: str) -> str:
    return f"{module.replace('__mp_main__', '__main__')}.{_name_of(code)}".lstrip(".")


def _unwrapped(
    code: types.CodeType, scope: _Scope, variables: _Scope
) -> tuple[types.CodeType, str]:
    """Returns the code, and the module's name, of the function that a wrapper stands for."""
    held = (variables.get(name) for name in code.co_freevars)
    called = (each.forward if isinstance(each, torch.nn.Module) else each for each in held)
    inner = [each for each in called if inspect.isfunction(each) or inspect.ismethod(each)]
    if code.co_flags & inspect.CO_VARARGS and len(inner) == 1:
        function = inspect.unwrap(inner[0])
        if own := getattr(function, "__code__", None):
            return own, str(function.__module__)
    return code, str(scope.get("__name__", ""))


def current_test() -> str:
    """Returns the id of the test that is running, which child processes inherit."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]


def _process_name() -> str:
    group = torch.distributed
    is_rank = group.is_available() and group.is_initialized()
    rank = str(group.get_rank()) if is_rank else os.environ.get("RANK")
    return f"rank {rank}" if rank else ""

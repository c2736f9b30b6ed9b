"""Holds a watched call against its Python function, which shows the faults of Dynamo itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness._torch.compiler.retracing import CannotTraceError
from harness.capture.python_state import what_has_changed
from harness.checks.layer_by_layer import judge_replay
from harness.checks.policies import WATCHED_GRAPH
from harness.checks.staleness import after_reuse
from harness.compare.tolerance import Bounds, Tolerance
from harness.engine.crashes import not_refused
from harness.model.findings import Finding
from harness.model.raising import UserCodeError
from harness.system.signals import HandlerWaits, postponing_handlers
from harness.watching.choosing import Choice
from harness.watching.function_twin import FunctionTwin, cannot
from harness.watching.recorded_call import RecordedGraphCall
from harness.watching.refusals import CannotCheckError, ForeignWriteError, HiddenStateError
from harness.watching.traced_path import TracedPath, UntracedCallError

# No rerun measures the rounding of NumPy's own functions.
_WITH_NUMPY = Tolerance(Bounds(1e-4, 1e-5))
_LAYOUTS = ("strides", "offset", "storage_size")  # They have been held against the graph's.


class TracingCheck:
    def __init__(self, call: RecordedGraphCall, choice: Choice, judges_draws: bool) -> None:
        self._call, self._choice, self._graph = call, choice, call.graph
        self._judges_draws, self._changes = judges_draws, list[str]()
        self.has_graph_raised = False  # In eager.

    def findings(
        self, results: Sequence[object], addresses: Mapping[str, int]
    ) -> list[Finding] | None:
        """Returns None, and lists why, if the function cannot run again."""
        if not (self._choice.frame and self._choice.traced.python and self._graph.state.watch_once):
            return None
        try:
            with postponing_handlers():
                found = self._with_new_trace(results, addresses)
            may_be_changed = self._call.other_writers.have_run() or self._call.kernels.compiled
            if found and may_be_changed and not self._choice.frame.is_as_guarded():
                raise cannot("what it reads was changed during the call")
        except HandlerWaits:
            self._graph.leave_out_tracing("a signal came")
        except UserCodeError as error:
            self._graph.leave_out_tracing(f"a second run of it raises {error}")
        except HiddenStateError as error:
            self._graph.leave_out_tracing(f"in Python it calls {error} in another way")
        except CannotCheckError as error:
            self._graph.leave_out_tracing(str(error))
        else:
            self._graph.record.traced_calls += 1
            if found and self._choice.site.index and not self._choice.site.guard:
                found[0] = after_reuse(found[0], self._changes)
            return found
        return None

    def _with_new_trace(
        self, results: Sequence[object], addresses: Mapping[str, int]
    ) -> list[Finding]:
        choice, graph = self._choice, self._graph
        assert choice.frame and choice.traced.python
        path = graph.paths.setdefault(choice.site.trace, TracedPath(choice.traced.python))
        try:
            return self._judge(path, results, addresses)
        except UntracedCallError as error:
            called = str(error)
        untraced = cannot(f"it calls {called}, which Dynamo does not trace")
        if not choice.site.index or called in graph.never_traced:
            graph.never_traced.add(called)
            raise untraced
        try:
            traced = choice.frame.trace_again()
        except CannotTraceError as error:
            raise cannot(f"it calls {called} now, and {error}") from None
        if not (traced and traced.python):
            return [_skipped(called)]
        new = graph.paths[choice.site.trace] = TracedPath(traced.python)
        try:
            return self._judge(new, results, addresses)
        except UntracedCallError as error:
            graph.never_traced.add(str(error))
            raise untraced from None

    def _judge(
        self, path: TracedPath, results: Sequence[object], addresses: Mapping[str, int]
    ) -> list[Finding]:
        call, graph = self._call, self._graph
        function = FunctionTwin(call.twin, self._choice, path)
        if graph.first_state is None:
            graph.first_state = function.state.in_words()
        found: list[Finding] | None = None
        try:
            found = self._differences(function, results, addresses)
        finally:
            if found != [] and self._choice.site.index:
                self._changes = what_has_changed(graph.first_state, function.state.in_words())
        return found

    def _differences(
        self, function: FunctionTwin, results: Sequence[object], addresses: Mapping[str, int]
    ) -> list[Finding]:
        call = self._call
        try:
            stretches = call.explore(function.forward, is_python=True)
        except ForeignWriteError as error:
            if not (name := function.path_of(error.address)):
                raise
            return [_lost_write(name)]
        except UserCodeError as error:
            is_doubtful = function.may_have_made_it_raise and not self.has_graph_raised
            if (
                is_doubtful
                or isinstance(error.error, NotImplementedError)
                or call.twin.has_kernel_raised
            ):
                raise cannot(f"eager raises {error}") from None
            return [not_refused(error.error)]
        compiled, is_wider = function.compiled(results, addresses)
        stretches = call.explore(function.forward, is_python=True) if is_wider else stretches
        stretches.judges_draws = self._judges_draws
        drawn = () if self._judges_draws else stretches.explorer.drawn
        policy = replace(WATCHED_GRAPH, wanted=lambda path, *_: path not in drawn)
        tolerance = _WITH_NUMPY if function.arrays or call.twin.graph.uses_numpy else Tolerance()
        judged = judge_replay(stretches, compiled, policy, call.twin.with_start, tolerance)
        found = [each for each in judged.findings if each.code not in _LAYOUTS]
        doubts = call.other_writers.explained(found, stretches.replayed.calls[0], compiled)
        if doubts:
            raise cannot("other threads may have written its arguments")
        return found


def _skipped(called: str) -> Finding:
    headline = f"In Python the function now calls {called}, and the compiled code does not"
    details = ["Dynamo cannot trace that, so it was not run to see what it does."]
    return Finding("output", "skipped_call", headline, details)


def _lost_write(name: str) -> Finding:
    headline = f"In Python the function writes to `{name}`, which the graph does not even get"
    return Finding("mutation", "lost_write", headline, subject=name)

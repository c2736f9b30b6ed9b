"""Chooses the calls of a graph that are checked, and the graph that eager runs for each."""

from __future__ import annotations

import os
import re
import traceback
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness._torch.call_context import GradAndAutocastState, layout_key
from harness._torch.compiler.frame_calls import parameters_of
from harness._torch.compiler.guards import as_at_entry, is_on_tensors
from harness._torch.compiler.retracing import CannotTraceError, Retracer
from harness._torch.compiler.traced_graph import Frame, TracedGraph
from harness.model.errors import Location
from harness.model.watch_options import WatchOptions
from harness.system.origins import Origin, origin_of_file
from harness.watching.graph import GUARDS, CallSite, WatchedGraph

_FIRST_LATER_CALL = 8


@dataclass(frozen=True)
class FrameCall:
    """The call of the Python function whose graph is being called."""

    code: types.CodeType
    scope: dict[str, Any]  # Its globals.
    bytecode: types.CodeType  # What Dynamo has made of it.
    bytecodes_scope: dict[str, Any]
    variables: dict[str, object]  # Its arguments and free variables.
    args: Sequence[object]  # What the bytecode has passed to its graph.
    trace_again: Callable[[], TracedGraph | None]  # None if it is no longer one graph.
    is_as_guarded: Callable[[], bool]  # Whether the guards that let the call in still hold.


@dataclass(frozen=True)
class Choice:
    site: CallSite
    traced: TracedGraph
    args: Sequence[object]  # Those of `traced`.
    take_back: Callable[[], None]  # Has a later call chosen in the place of this one.
    frame: FrameCall | None = None  # A graph that is compiled by itself has none.


class _Sample:
    """The first calls of one kind, later ones with new layouts, and ever rarer ones besides."""

    def __init__(self, options: WatchOptions) -> None:
        self._options, self._layouts = options, set[int]()
        self._first = self._later = self._seen = 0
        self._due = _FIRST_LATER_CALL

    def take(self, args: Sequence[object]) -> Callable[[], None] | None:
        """If the call is chosen, returns what takes that back."""
        calls, layouts = self._options.calls, self._options.layouts
        if calls is None:
            return lambda: None
        self._seen += 1
        if self._options.has_intervals and self._seen >= self._due:  # A graph may go stale.
            self._due *= 2
            return lambda: None
        is_first = self._first < calls
        if not is_first and layouts is not None and self._later >= layouts:
            return None
        is_new = (key := layout_key(args)) not in self._layouts
        if not (is_first or is_new):
            return None
        self._layouts.add(key)
        self._first, self._later = self._first + is_first, self._later + (not is_first)

        def take_back() -> None:
            self._layouts -= {key} if is_new else set()
            self._first, self._later = self._first - is_first, self._later - (not is_first)

        return take_back


class Chooser:
    def __init__(
        self,
        graph: WatchedGraph,
        frame: Frame,
        traced: TracedGraph | None,
        scope: Callable[[], dict[str, object]] | None,
        is_traced_by_first_call: bool,
    ) -> None:
        """Code that was loaded has no `traced`. `scope` gives the function's globals."""
        self.graph, self._frame, self._traced, self._scope = graph, frame, traced, scope
        self._samples: dict[Hashable, _Sample] = {}
        self._process = os.getpid()
        self._has_usable_guards: bool | None = None if is_traced_by_first_call else True
        self._retracer: Retracer | None = None

    def choose(self, args: Sequence[object], caller: types.FrameType, index: int) -> Choice | None:
        if self.graph.is_wrong and not self._frame.guards:
            return None
        with as_at_entry(caller):
            choice = self._choose(args, caller, index)
        if not (choice and (frame := self._own_frame(caller))):
            return choice
        return replace(choice, frame=self._frame_call(frame, args, choice.site))

    def _frame_call(
        self, frame: types.FrameType, args: Sequence[object], site: CallSite
    ) -> FrameCall:
        assert self._scope
        code, guards, state = self._frame.code, self._frame.guards, GradAndAutocastState.here()
        names, known = (*parameters_of(code), *code.co_freevars), frame.f_locals
        variables = {name: known[name] for name in names if name in known}
        caches = torch.is_autocast_cache_enabled()

        def trace_again() -> TracedGraph | None:
            with state.entered():
                return self._retracer_now().trace_whole(variables)

        def refusal() -> str:
            with state.entered(caches):  # That is guarded too.
                return guards.refusal(variables) if guards and not site.guard else ""

        scopes = self._scope(), frame.f_code, frame.f_globals
        return FrameCall(code, *scopes, variables, args, trace_again, lambda: not refusal())

    def _choose(self, args: Sequence[object], caller: types.FrameType, index: int) -> Choice | None:
        if not self._traced:
            return self._of_loaded(args, caller, index)
        if refusal := self._refusal(caller):
            return self._of_refused(args, caller, index, refusal)
        if take_back := self._take(None, args):
            site = CallSite(index, _called_at(self._own_frame(caller) or caller))
            return Choice(site, self._traced, [*args, *self._traced.constants], take_back)
        return None

    def _take(self, kind: Hashable, args: Sequence[object]) -> Callable[[], None] | None:
        if self.graph.is_wrong:
            return None
        with self.graph.state.counting:
            if self._process != os.getpid():  # A fork checks its own first calls.
                self._process, self._samples = os.getpid(), {}
            if kind not in self._samples:
                self._samples[kind] = _Sample(self.graph.state.options)
            return self._samples[kind].take(args)

    def _own_frame(self, caller: types.FrameType) -> types.FrameType | None:
        """Returns the frame of the bytecode that Dynamo has made of the function."""
        code = self._frame.code
        for frame, _ in traceback.walk_stack(caller) if self._scope else ():
            if (frame.f_code.co_filename, frame.f_code.co_name) == (code.co_filename, code.co_name):
                return frame
        return None

    def _refusal(self, caller: types.FrameType) -> str:
        guards, is_first = self._frame.guards, self._has_usable_guards is None
        is_needed = guards and (
            is_first or (self._has_usable_guards and guards.were_skipped(caller))
        )
        if not (guards and is_needed and (frame := self._own_frame(caller))):
            return ""
        refusal = guards.refusal(dict(frame.f_locals))
        if not is_first:
            return refusal
        # They were made from this call, so a refusal is no fault of the program.
        self._has_usable_guards = not refusal
        if refusal and guards.were_skipped(caller):
            self.graph.leave_out(GUARDS, f"The dropped guards could not be evaluated: {refusal}.")
        return ""

    def _of_refused(
        self, args: Sequence[object], caller: types.FrameType, index: int, refusal: str
    ) -> Choice | None:
        graph, kind, frame = self.graph, re.sub(r"\d+", "", refusal), self._own_frame(caller)
        assert frame
        if kind in graph.refusals:
            return None
        site = CallSite(index, _called_at(frame), refusal, kind)
        try:
            return self._traced_again(args, frame, site)
        except CannotTraceError as error:
            graph.refuse(site, str(error))
            return None

    def _of_loaded(
        self, args: Sequence[object], caller: types.FrameType, index: int
    ) -> Choice | None:
        frame, graph = self._own_frame(caller), self.graph
        assert frame
        try:
            choice = self._traced_again(args, frame, CallSite(index, _called_at(frame)))
        except CannotTraceError as error:
            graph.leave_out("loaded", f"A call was not checked, since {error}.")
            return None
        graph.record.ops = max(graph.record.ops, choice.traced.ops if choice else 0)
        return choice

    def _retracer_now(self) -> Retracer:
        if not self._retracer:
            assert self._scope
            backend = (self._traced.backend, self._traced.options) if self._traced else (None, {})
            self._retracer = Retracer(self._frame, self._scope(), *backend)
        return self._retracer

    def _traced_again(
        self, args: Sequence[object], frame: types.FrameType, site: CallSite
    ) -> Choice | None:
        """Every call must fit the guards of a new trace, since a refusal names only the first."""
        if self.graph.is_wrong:
            return None
        retracer, variables = self._retracer_now(), dict(frame.f_locals)
        if not (found := retracer.find(variables)):
            with self.graph.state.busy(f"tracing {self.graph.record.case} again"):
                found = retracer.find(variables) or retracer.trace(variables, frame.f_code)
        # Past a guard on a Python value, equal results in one call say nothing of the next.
        is_sampled = not site.guard or is_on_tensors(site.guard)
        if not (take_back := self._take(found, args) if is_sampled else (lambda: None)):
            return None
        own = [*retracer.arguments(found, variables), *found.graph.constants]
        return Choice(replace(site, trace=found), found.graph, own, take_back)


def users_place(frame: types.FrameType | None) -> Location | None:
    for each, line in traceback.walk_stack(frame) if frame else ():
        file = each.f_code.co_filename
        if origin_of_file(file) is Origin.USER and line and file != "<string>":
            return Location(file, line)
    return None


def _called_at(own: types.FrameType) -> str:
    place = users_place(own.f_back)
    return f", made at {place}" if place else ""

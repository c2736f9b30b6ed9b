"""Watches code that is compiled ahead of its calls, or loaded, and lists what cannot be checked.

Each method stands around a function of torch's, which it gets first.
"""

import inspect
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from harness._torch.compiler import packages, precompiled
from harness._torch.compiler.precompiled import Installed
from harness._torch.compiler.traced_graph import Frame, TracedGraph, as_given
from harness._torch.isolation import assigned_settings
from harness._torch.ops.dispatching import is_compiling, is_in_backward
from harness.model.findings import NOT_REFUSED, Finding
from harness.watching.choosing import Chooser, users_place
from harness.watching.graph import CallSite, WatchedGraph
from harness.watching.this_thread import this_thread
from harness.watching.watcher import Compiled, Watcher

_PACKAGE = "It does not hold its graph, so no value was compared. A case has the mode `aoti`."
_CUDA_GRAPH = "A replay runs no Python, so only the calls that were made without one are checked."
_FROM_AOT = "It is held against the graph that Inductor was given, so AOTAutograd is not checked."


class OtherCompiles:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._state = watcher, watcher.state
        self._size_limits: weakref.WeakKeyDictionary[WatchedGraph, list[packages.SizeLimit]]
        self._size_limits = weakref.WeakKeyDictionary()
        # These two are by the id of torch's object.
        self._packages: dict[int, WatchedGraph] = {}
        self._of_inductor: dict[int, Compiled] = {}
        self._cuda_graphs: WatchedGraph | None = None

    @property
    def _is_own(self) -> bool:
        """Whether a compile is no part of another, and so needs watching by itself."""
        return not (self._state.is_paused or this_thread.is_compiling)

    def aot_compile(self, compile_it: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_own:
            return compile_it(model, *args, **kwargs)
        graphs: list[TracedGraph] = []

        def keep(traced: TracedGraph, same: Compiled) -> Compiled:
            graphs.append(traced)
            return same

        code = precompiled.traced_code(model)
        with (
            precompiled.compiling_alone(),
            self._watcher.with_caches(),
            self._watcher.compiling(code, (code, ""), None, keep),
        ):
            function = compile_it(model, *args, **kwargs)
        with self._state.guarded():
            backend = (
                inspect.signature(compile_it).bind(model, *args, **kwargs).arguments["backend"]
            )
            traced = graphs[-1].compiled_by(*as_given(backend))
            self._stand_in(precompiled.graph_of_function(function), traced)
        return function

    def aot_function(self, set_up: Any, function: Any) -> None:
        set_up(function)
        if self._is_own:
            with self._state.guarded():
                self._stand_in(precompiled.graph_of_function(function), None)

    def precompiled(self, install: Any, package: Any, *args: Any, **kwargs: Any) -> None:
        install(package, *args, **kwargs)
        if not self._state.is_paused:
            with self._state.guarded():
                for each in precompiled.graphs_of_package(package):
                    self._stand_in(each, None)

    def _stand_in(self, installed: Installed, traced: TracedGraph | None) -> None:
        frame = traced.frame if traced else Frame(installed.code, None, assigned_settings())
        scope, ops = installed.own_scope, traced.ops if traced else 0
        graph = self._watcher.new_graph(installed.code, scope.get("__name__", ""), frame, ops)
        chooser = Chooser(graph, frame, traced, lambda: scope, False)
        installed.wrap(lambda compiled: self._watcher.stand_in(chooser, compiled))

    def standalone(self, compile_it: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        traced = None
        if self._is_own:
            with self._state.guarded():
                options = (kwargs.get("options") or {}).get("config_patches") or {}
                traced = TracedGraph.of(_frame("standalone"), module, "inductor", options)
        with self._watcher.with_caches() if traced else nullcontext():
            artifact = compile_it(module, *args, **kwargs)
        if traced:
            with self._state.guarded():
                graph = self._new_graph("standalone_compile", traced.ops)
                precompiled.wrap_artifact(artifact, self._piece(graph, traced))
        return artifact

    def _new_graph(self, name: str, ops: int = 0) -> WatchedGraph:
        return self._watcher.graph_called(name, users_place(inspect.currentframe()), ops)

    def _piece(self, graph: WatchedGraph, traced: TracedGraph) -> Callable[[Compiled], Compiled]:
        chooser = Chooser(graph, traced.frame, traced, None, False)
        return lambda compiled: torch.compiler.disable(
            self._watcher.stand_in(chooser, compiled, True)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def inductor_call(self, call: Any, compiled: Any, inputs: list[object]) -> Any:
        is_covered = precompiled.is_backward(compiled) or is_in_backward() or is_compiling()
        if not (is_covered or self._watcher.is_idle or id(compiled) in self._of_inductor):
            with self._state.guarded():
                self._of_inductor[id(compiled)] = self._for_inductors(call, compiled)
                weakref.finalize(compiled, self._of_inductor.pop, id(compiled), None)
        if is_covered or not (stand_in := self._of_inductor.get(id(compiled))):
            return call(compiled, inputs)
        args = inputs[:]
        if isinstance(inputs, list):  # As Inductor's code does.
            inputs.clear()
        return stand_in(*args)

    def _for_inductors(self, call: Any, compiled: Any) -> Compiled:
        graph, held = (
            self._new_graph("a graph of Inductor's", precompiled.ops_in(compiled)),
            weakref.ref(compiled),
        )
        traced = precompiled.inductors_input(compiled, _frame("inductor"))

        def run(*args: object) -> Any:
            return call(held(), list(args))

        if isinstance(traced, TracedGraph):
            graph.leave_out("loaded", _FROM_AOT)
            return self._piece(graph, traced)(run)
        graph.leave_out("unseen", f"The watch has not seen it compiled, and {traced}.")

        def counted(*args: object) -> Any:
            self._count(graph)
            return run(*args)

        return counted

    def _count(self, graph: WatchedGraph) -> None:
        if not self._watcher.is_idle:
            with self._state.guarded():
                self._watcher.count_call(graph)

    def aoti_load(self, load: Any, package: Any, *args: Any, **kwargs: Any) -> None:
        load(package, *args, **kwargs)
        if self._is_own and not this_thread.depth:
            with self._state.guarded():
                graph = self._packages[id(package)] = self._new_graph("an AOTInductor package")
                weakref.finalize(package, self._packages.pop, id(package), None)
                graph.leave_out("unseen", _PACKAGE)
                self._watcher.note_use(graph)

    def aoti_file(self, load: Any, file: str, model: str, *args: Any, **kwargs: Any) -> Any:
        package = load(file, model, *args, **kwargs)
        with self._state.guarded():
            if graph := self._packages.get(id(package)):
                if (limits := packages.size_limits(file, model)) is None:
                    graph.leave_out("unseen", "It has no source, so its sizes were not checked.")
                self._size_limits[graph] = limits or []
        return package

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def aoti_call(self, call: Any, package: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (graph := self._packages.get(id(package))) or self._watcher.is_idle:
            return call(package, *args, **kwargs)
        self._count(graph)
        result = call(package, *args, **kwargs)
        with self._state.guarded():
            limits = () if graph.is_wrong else self._size_limits.get(graph, ())
            if limits and (first := next(packages.exceeded(limits, package, args, kwargs), None)):
                place = users_place(inspect.currentframe())
                site = CallSite(graph.record.calls - 1, f", made at {place}" if place else "")
                graph.report([_other_size(*first)], site, stage="aoti")
        return result

    def cuda_capture(self, begin: Any, *args: Any, **kwargs: Any) -> Any:
        this_thread.captures += 1
        return begin(*args, **kwargs)

    def cuda_replay(self, replay: Any, *args: Any) -> Any:
        this_thread.replays += 1
        if not (this_thread.depth or is_in_backward()):
            if not self._cuda_graphs:
                self._cuda_graphs = self._new_graph("replays of CUDA graphs")
                self._cuda_graphs.leave_out("unseen", _CUDA_GRAPH)
            self._count(self._cuda_graphs)
        return replay(*args)


def _frame(name: str) -> Frame:
    """Stands for Dynamo's, of a graph that has no function."""
    return Frame(compile("", "", "exec").replace(co_name=name), None, assigned_settings())


def _other_size(limit: packages.SizeLimit, shape: list[int]) -> Finding:
    size = f"{'' if limit.is_exact else 'at most '}{limit.size}"
    details = [
        f"tensor {limit.argument + 1} has shape {shape}",
        f"Its dimension {limit.dimension} was exported with a size of {size}.",
    ]
    headline = "The package returns a result for a size for which it was not exported"
    remedy = "Export that size as dynamic, or set AOTI_RUNTIME_CHECK_INPUTS=1 to get an error."
    return Finding("output", NOT_REFUSED, headline, details, remedy)

"""Sees each frame that Dynamo compiles for a program, and stands between it and its graph."""

from __future__ import annotations

import functools
import logging
import re
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from keyword import iskeyword
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from harness._torch.compiler.capture import graph_break_in, tapping
from harness._torch.compiler.guards import AllGuards
from harness._torch.compiler.input_uses import Use, input_uses
from harness._torch.compiler.node_notes import notes_on, places_in_model
from harness._torch.compiler.settings import CONFIGS
from harness._torch.isolation import assigned_settings
from harness._torch.ops.library import is_opaque, overloads_of
from harness._torch.ops.places import PLACE
from harness._torch.patches import Patch
from harness.graphs.notes import Place
from harness.graphs.placeholders import user_name
from harness.system.origins import origin_of_module

_Callable = Callable[..., Any]


@dataclass
class Frame:
    """One compile of a function, or of what follows a graph break in it."""

    code: types.CodeType
    compile_id: Any
    settings: Mapping[tuple[str, str], object]  # Those that differ from their defaults.
    recompile_reasons: list[str] = field(default_factory=list)
    breaks: dict[str, str] = field(default_factory=dict)  # The reason, by file and line.
    guards: AllGuards | None = None


@dataclass(frozen=True)
class TracedGraph:
    """Dynamo's graph, as it was before the backend had it."""

    frame: Frame
    module: GraphModule
    sources: list[str]  # Of the inputs, as guards spell them.
    uses: list[Use]
    output_places: list[Place | None]
    is_dynamic: bool
    backend: str | _Callable
    options: Mapping[str, object]  # Inductor's.
    runs_users_code: bool  # A kernel, or a function that is allowed in the graph.
    is_from_cache: bool = False

    @property
    def constants(self) -> list[torch.Tensor]:
        return [*self.module.parameters(), *self.module.buffers()]

    def setting(self, name: str) -> object:
        """One of Inductor's, as it was for this compile."""
        config = CONFIGS["inductor"]
        assigned = self.frame.settings.get((config.__name__, name), config._config[name].default)
        return self.options.get(name, assigned)


@contextmanager
def watching_frame(
    code: types.CodeType,
    compile_id: Any,
    stand_in: Callable[[TracedGraph, _Callable], _Callable],
    guarded: Callable[[], AbstractContextManager[None]],
) -> Iterator[Frame]:
    """Watches one compile. The program calls what `stand_in` makes of the graph and its backend's.

    The harness's own work is done under `guarded`, which keeps its exceptions from the compile.
    """
    frame = Frame(code, compile_id, assigned_settings())

    def compiling(call_backend: Any, output: Any, given: GraphModule, *args: Any) -> Any:
        if output.export or output.root_tx.f_code is not code:
            return call_backend(output, given, *args)
        describe = None
        with guarded():
            describe, hits = _describe(frame, given, output.compiler_fn), _cache_hits()
        compiled = call_backend(output, given, *args)
        if describe:
            with guarded():
                return stand_in(describe(is_from_cache=_cache_hits() > hits), compiled)
        return compiled

    def recompiling(find_reasons: Any, *args: Any, **kwargs: Any) -> Any:
        frame.recompile_reasons = find_reasons(*args, **kwargs)
        return frame.recompile_reasons

    def guarding(build: Any, *args: Any, **kwargs: Any) -> None:
        build(*args, **kwargs)
        if args[1] is code:
            with guarded():
                frame.guards = AllGuards.of(build, *args, **kwargs)

    def breaking(record: logging.LogRecord) -> None:
        with guarded():
            if found := graph_break_in(record):
                frame.breaks.setdefault(*found)

    with ExitStack() as stack:
        stack.enter_context(Patch.BACKEND.wrap(compiling))
        stack.enter_context(Patch.RECOMPILE.wrap(recompiling))
        stack.enter_context(Patch.GUARDS.wrap(guarding))
        stack.enter_context(tapping({"graph_breaks": (logging.DEBUG, breaking)}))
        yield frame


def _describe(frame: Frame, given: GraphModule, backend: Any) -> functools.partial[TracedGraph]:
    notes, graph = notes_on(given), given.graph
    inputs = graph.find_nodes(op="placeholder")
    (outputs,) = graph.find_nodes(op="output")[0].args
    return functools.partial(
        TracedGraph,
        frame,
        _copy(given),
        [notes.sources.get(each.target, each.target) for each in inputs],
        input_uses(given),
        [notes.places.get(getattr(each, "name", "")) for each in outputs],
        any(isinstance(each.meta.get("example_value"), torch.SymInt) for each in inputs),
        *_as_given(backend),
        _runs_users_code(given),
    )


def _copy(module: GraphModule) -> GraphModule:
    """Copies the code, which a backend may edit, and none of the tensors."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    places = places_in_model(graph)
    for node in graph.nodes:
        node.meta = {PLACE: places[node.name]}  # The rest would keep the compile's fakes alive.
        # Run as it is, that op draws other numbers when it recomputes, which eager does not.
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
    copy = GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, _copy(child))
    return copy


def _as_given(backend: Any) -> tuple[str | _Callable, Mapping[str, object]]:
    """The backend as `torch.compile` was given it, and Inductor's options."""
    while type(backend).__name__ == "WrapBackendDebug":
        backend = backend.__wrapped__
    if type(backend) is torch._TorchCompileInductorWrapper:
        return "inductor", backend.config
    if type(backend) is not torch._TorchCompileWrapper:
        return backend, {}
    if backend.kwargs:
        return functools.partial(backend.compiler_fn, **backend.kwargs), {}
    registered = torch._dynamo.backends.registry._COMPILER_FNS.get(backend.compiler_name)
    return backend.compiler_name if registered is backend.compiler_fn else backend.compiler_fn, {}


def _runs_users_code(module: GraphModule) -> bool:
    def is_users(node: torch.fx.Node) -> bool:
        if node.op != "call_function":
            return node.op == "call_module"
        if ops := overloads_of(node.target):
            return any(map(is_opaque, ops))
        home = getattr(node.target, "__module__", None) or "torch"
        return origin_of_module(home).is_under_test or "trampoline" in str(node.target)

    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(is_users(node) for graph in graphs for node in graph.nodes)


def _cache_hits() -> int:
    counters = torch._dynamo.utils.counters
    # Not by index, which would add keys that the program's own tests may list.
    pairs = ("aot_autograd", "autograd_cache_hit"), ("inductor", "fxgraph_cache_hit")
    return sum(counters[group].get(name, 0) for group, name in pairs if group in counters)


def graph_source(module: GraphModule, name: str) -> tuple[str, dict[str, object]]:
    """The graph as plain functions, of which the last has this name, and the globals they need."""
    code = module.graph.python_code("self")
    parts, scope, text = [], dict(code.globals), code.src.strip()
    held = {each.target for each in module.graph.nodes if each.op in ("get_attr", "call_module")}
    for target in sorted(held, key=len, reverse=True):
        value = functools.reduce(getattr, target.split("."), module)
        own = f"{name}_{target.replace('.', '_')}"
        text = text.replace(f"self.{target}", own)
        if isinstance(value, GraphModule):
            source, needed = graph_source(value, own)
            parts.append(source)
            scope |= needed
        else:
            scope[own] = value
    for each in module.graph.find_nodes(op="placeholder"):
        plain = user_name(each.target, ()) or ""
        if plain.isidentifier() and not (iskeyword(plain) or re.search(rf"\b{plain}\b", text)):
            text = re.sub(rf"\b{each.target}\b", plain, text)
    text = text.replace("def forward(self, ", f"def {name}(", 1)
    return "\n\n".join([*parts, text.replace("def forward(self", f"def {name}(", 1)]), scope

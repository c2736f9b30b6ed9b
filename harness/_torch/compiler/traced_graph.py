"""`TracedGraph`: a graph as it was before its backend had it, which eager can run."""

from __future__ import annotations

import functools
import itertools
import re
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from harness._torch.compiler.guards import AllGuards
from harness._torch.compiler.input_uses import Use, input_uses
from harness._torch.compiler.node_notes import notes_on, place_of, places_in_model
from harness._torch.compiler.settings import CONFIGS
from harness._torch.compiler.traced_code import TracedCode
from harness._torch.generators import private_generators
from harness._torch.ops.library import Op, coordinates, is_custom, is_opaque, overloads_of
from harness._torch.ops.places import PLACE
from harness.graphs.notes import Place
from harness.graphs.placeholders import source_path
from harness.system.origins import origin_of_module

Backend = str | Callable[..., Any]
_CASTS = ("to", "type", "type_as", "half", "bfloat16", "float", "double")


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
    frame: Frame
    module: GraphModule  # It takes the `constants` after the compiled graph's own inputs.
    constants: list[torch.Tensor]
    uses: dict[str, Use]  # By the user's name of each input, in order. A twin corrects them.
    results: dict[str, Place | None]  # By the user's name of each, with where it is computed.
    is_dynamic: bool
    backend: Backend | None  # It is not known of code that was loaded.
    options: Mapping[str, object]  # Inductor's.
    ops: int
    python: TracedCode | None  # None if Dynamo has not made it.
    round_trip: Place | None  # The first cast to a narrow float that is cast back at once.
    is_from_cache: bool = False

    @classmethod
    def of(
        cls,
        frame: Frame,
        given: GraphModule,
        backend: Backend | None,
        options: Mapping[str, object],
        output_graph: Any = None,
    ) -> TracedGraph:
        """With Dynamo's `output_graph`, it finds the keys under which results are returned."""
        notes, graph = notes_on(given), given.graph
        attributes = {x: _attribute(given, x.target) for x in graph.nodes if x.op == "get_attr"}
        held = {node: each for node, each in attributes.items() if isinstance(each, torch.Tensor)}
        inputs = [*graph.find_nodes(op="placeholder"), *held]
        names = _distinct(source_path(notes.sources.get(x.target, x.target)) for x in inputs)
        (outputs,) = graph.find_nodes(op="output")[0].args
        outputs = outputs if isinstance(outputs, list | tuple) else []
        places = [notes.places.get(getattr(each, "name", "")) for each in outputs]
        return cls(
            frame,
            _copy(given, list(held)),
            list(held.values()),
            dict(zip(names, input_uses(given, inputs), strict=True)),
            dict(zip(_result_names(outputs, names, output_graph), places, strict=True)),
            any(
                isinstance(x.meta.get("example_value", x.meta.get("val")), torch.SymInt)
                for x in inputs
            ),
            backend,
            options,
            len(list(_calls(given))),
            output_graph and TracedCode.of(output_graph),
            next(map(place_of, filter(_is_round_trip, _calls(given))), None),
        )

    def compiled_by(self, backend: Backend, options: Mapping[str, object]) -> TracedGraph:
        return replace(self, backend=backend, options=options)

    def setting(self, name: str) -> object:
        """Returns one of Inductor's, as it was for this compile."""
        config = CONFIGS["inductor"]
        assigned = self.frame.settings.get((config.__name__, name), config._config[name].default)
        return self.options.get(name, assigned)

    def named_results(self, result: object) -> dict[str, object]:
        if isinstance(result, list | tuple) and len(result) == len(self.results):
            return dict(zip(self.results, result, strict=True))
        return {"output": result}

    @property
    def text(self) -> str:
        """Its code and the user's lines, as its log has them."""
        places = filter(None, (each.meta.get(PLACE) for each in _calls(self.module)))
        return "\n".join([self.module.code, *(each.code for each in places)])

    @functools.cached_property
    def runs_users_code(self) -> bool:
        """Whether it calls a kernel, or a function that is allowed in the graph."""
        return any(map(_is_users, _calls(self.module)))

    @functools.cached_property
    def uses_numpy(self) -> bool:
        return any(
            type(each.target).__name__.lower().startswith("numpy") for each in _calls(self.module)
        )

    @property
    def custom_ops(self) -> list[Op]:
        ops = {op for each in _calls(self.module) for op in overloads_of(each.target)}
        return list(filter(is_custom, ops))

    @functools.cached_property
    def has_collectives(self) -> bool:
        return any(coordinates(op) for x in _calls(self.module) for op in overloads_of(x.target))

    @functools.cached_property
    def for_twin(self) -> GraphModule:
        """The module, with what eager cannot run as it is, or not beside the program, replaced."""
        return rewritten(self.module, _for_twin)


def _attribute(module: GraphModule, path: str) -> object:
    return functools.reduce(getattr, path.split("."), module)


def _calls(module: GraphModule) -> Iterator[Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return (node for graph in graphs for node in graph.nodes if node.op.startswith("call"))


def _is_round_trip(node: Node) -> bool:
    def width(of: object) -> int:
        value = of.meta.get("example_value") if isinstance(of, Node) else None
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.element_size() if value is not None and is_float else 0

    def is_cast(of: Node) -> bool:
        return of.op == "call_method" and of.target in _CASTS

    is_narrowing = is_cast(node) and width(node) == 2 < width(node.args[0])
    return is_narrowing and any(is_cast(each) and width(each) > 2 for each in node.users)


def _distinct(names: Iterator[str]) -> list[str]:
    found, taken = [], Counter(["output"])
    for name in names:
        found.append(name + "'" * taken[name])
        taken[name] += 1
    return found


def _result_names(outputs: Any, inputs: list[str], output_graph: Any) -> list[str]:
    """Dynamo calls a node after the first variable that holds it."""
    stack = output_graph.root_tx.stack[-1:] if output_graph else []
    keys = {node: key for each in stack for node, key in _keys_in(each)}
    names: list[str] = []
    for index, node in enumerate(outputs):
        name = ""
        if output_graph and isinstance(node, Node) and node.op.startswith("call"):
            own, default = (
                re.sub(r"(_\d+)+$", "", x).strip("_")
                for x in (node.name, node.graph._target_to_str(node.target))
            )
            name = keys.get(node) or (own if own != default else "")
        is_taken = any(re.match(rf"{re.escape(name)}\b", each) for each in inputs)
        name = f"new {name}" if name and is_taken else name
        names.append(name if name not in ("", "output", *names) else f"output[{index}]")
    return names


def _keys_in(value: Any) -> Iterator[tuple[Node, str]]:
    """Yields the tensors in a dict that Dynamo is about to return, each with its key."""
    items = getattr(value, "items", None) if "Dict" in type(value).__name__ else None
    for key, each in items.items() if isinstance(items, dict) else ():
        word, proxy = vars(key.vt).get("value"), vars(each).get("proxy")
        if isinstance(word, str) and word.isidentifier() and proxy is not None:
            yield proxy.node, word


def _copy(module: GraphModule, lifted: list[Node]) -> GraphModule:
    """Copies the code, which a backend may edit, and none of the tensors."""
    graph, copies = torch.fx.Graph(), dict[Node, Node]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for node in lifted:
        copies[node] = graph.placeholder(node.name)
    graph.output(graph.graph_copy(module.graph, copies))
    places = places_in_model(graph)
    for node in graph.nodes:
        node.meta = {PLACE: places[node.name]}  # The rest would keep the compile's fakes alive.
        # Run as it is, that op draws other numbers when it recomputes, which eager does not.
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
    copy = GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, _copy(child, []))
    return copy


def rewritten(module: GraphModule, change: Callable[[Node], None]) -> GraphModule:
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        if node.op == "call_function":
            change(node)
    copy = GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, rewritten(child, change))
    return copy


def _for_twin(node: Node) -> None:
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    name = getattr(node.target, "__name__", "") if is_higher_order else ""
    if node.target is checkpoint:
        node.target, node.kwargs = _checkpointed, {}
    elif name == "invoke_subgraph":  # Its backward pass works only inside the compiler.
        node.target = _call_region
    elif name == "print":
        node.target = _print_nothing


def _call_region(region: Callable[..., Any], _: object, *args: object) -> Any:
    return region(*args)


def _print_nothing(*args: object, **kwargs: object) -> None:
    pass


def _checkpointed(function: Callable[..., Any], *args: object) -> Any:
    """Computes again with the same random numbers. torch would set the global generators."""
    generators, runs = private_generators(), itertools.count()
    start = dict(generators.now)

    def run(*args: object) -> Any:
        if not next(runs):
            return function(*args)
        with generators.restored(), generators.in_use():
            generators.now = dict(start)
            return function(*args)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def as_given(backend: Any) -> tuple[Backend, Mapping[str, object]]:
    """Returns the backend as `torch.compile` was given it, and Inductor's options."""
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


def _is_users(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_module"
    if ops := overloads_of(node.target):
        return any(map(is_opaque, ops))
    home = getattr(node.target, "__module__", None) or "torch"
    return origin_of_module(home).is_under_test or "trampoline" in str(node.target)

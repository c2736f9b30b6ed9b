"""Code that is compiled or loaded other than by a call of `torch.compile`'s function."""

from __future__ import annotations

import ast
import math
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dynamo import convert_frame

from harness._torch.compiler.input_uses import Use
from harness._torch.compiler.traced_graph import Frame, TracedGraph

_Callable = Callable[..., Any]


@dataclass(frozen=True)
class Installed:
    """A compiled graph, where Dynamo's bytecode for a function finds it."""

    code: types.CodeType  # The function's own.
    scope: dict[str, Any]  # The bytecode's globals.
    name: str

    def wrap(self, stand_in: Callable[[_Callable], _Callable]) -> None:
        self.scope[self.name] = torch.compiler.disable(stand_in(self.scope[self.name]))

    @property
    def own_scope(self) -> dict[str, Any]:
        """The function's globals. Of those, an artifact holds only a few."""
        modules = (each for each in list(sys.modules.values()) if type(each) is types.ModuleType)
        at_home = (x for x in map(vars, modules) if x.get("__file__") == self.code.co_filename)
        return next(at_home, self.scope)


def traced_code(model: Any) -> types.CodeType:
    """Returns the code that `aot_compile` traces."""
    code: types.CodeType = convert_frame.get_traced_fn(model)[0].__code__
    return code


def compiling_alone() -> Any:
    return convert_frame.compile_lock


def graph_of_function(function: Any) -> Installed:
    """Takes what `aot_compile` or `load_compiled_function` has returned."""
    artifacts = function._artifacts
    return Installed(artifacts.original_code, function.fn.__globals__, artifacts.backend_id)


def graphs_of_package(package: Any) -> Iterator[Installed]:
    for code, entry in package._codes.items():
        scope = vars(sys.modules[entry.python_module])
        yield from (Installed(code, scope, each) for each in entry.backend_ids if each in scope)


def wrap_artifact(artifact: Any, stand_in: Callable[[_Callable], _Callable]) -> None:
    """Takes what `standalone_compile` has returned. What is saved of it stays the same."""
    owner, name = (
        (artifact.inner_fn, "compiled_fn")
        if "inner_fn" in vars(artifact)
        else (artifact, "_compiled_fn")
    )
    compiled = getattr(owner, name)
    vars(watched := stand_in(compiled)).update(getattr(compiled, "__dict__", {}))
    setattr(owner, name, watched)


def is_backward(compiled: Any) -> bool:
    return bool(compiled.fx_kwargs.get("is_backward"))


def inductors_input(compiled: Any, frame: Frame) -> TracedGraph | str:
    """Returns the graph that Inductor has kept as text beside its code, or why that can't serve."""
    if not compiled.fx_kwargs.get("is_inference"):
        return "it has a backward pass"
    try:
        tree = ast.parse(getattr(compiled, "runnable_graph_str", ""))
    except SyntaxError:
        tree = ast.Module([], [])
    functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
    if not (forward := next((x for x in functions if x.name == "forward"), None)):
        return "it does not hold its graph"
    names = {each.id for each in ast.walk(forward) if isinstance(each, ast.Name)}
    if "self" in names or "kernel_idx" in ast.dump(forward):
        return "its graph has constants, subgraphs or Triton kernels, which it does not hold"
    del forward.args.args[0]
    scope: dict[str, Any] = {"torch": torch, "device": torch.device, "math": math}
    scope |= {"inf": math.inf, "nan": math.nan, "__name__": "torch.fx"}
    exec(compile(ast.Module([forward], []), "<eval_with_key>", "exec"), scope)
    graph = torch.fx.Graph()
    inputs = tuple(graph.placeholder(each.arg) for each in forward.args.args)
    scope["forward"].__module__ = "inductors_input"
    graph.output(graph.call_function(scope["forward"], inputs))
    traced = TracedGraph.of(frame, torch.fx.GraphModule({}, graph), None, {})
    written = compiled.mutated_input_idxs
    uses = {x: Use.ANY if at in written else Use.READ for at, x in enumerate(traced.uses)}
    return replace(traced, uses=uses, ops=ops_in(compiled))


def ops_in(compiled: Any) -> int:
    return str(getattr(compiled, "runnable_graph_str", "")).count(" = torch.ops.")

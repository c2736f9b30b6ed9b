"""Sees what a backend makes of Dynamo's graph, without wrapping the backend."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.fx import GraphModule

from harness._torch.compiler.printing import graph_text
from harness._torch.patches import Patch
from harness.graphs.compilation import Compilation


@contextmanager
def watching_backend(current: Callable[[], Compilation | None]) -> Iterator[None]:
    """Gives the current compilation its `rewritten` graph, if the backend changes Dynamo's."""
    # The modules that went on to a compiler, each as it was before that compiler's own passes.
    handed: dict[GraphModule, str] = {}
    outer: list[tuple[Compilation, GraphModule]] = []

    def noting(compiler: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(module, GraphModule) and module not in handed:
            handed[module] = graph_text(module)
        return compiler(module, *args, **kwargs)

    def watched(call_backend: Any, self: Any, given: GraphModule, *args: Any, **kwargs: Any) -> Any:
        compilation, before, earlier = current(), graph_text(given), len(handed)
        size, code = _size(given), _code_for(given)
        result = call_backend(self, given, *args, **kwargs)
        if compilation is None:
            return result
        new = list(handed)[earlier:]
        returned = getattr(result, "__self__", result)
        held = [each for each in _held_by(result) if each not in handed and each is not given]
        if not isinstance(returned, GraphModule):
            is_piece = len(new) != 1 or any(new[0] in each.children() for each in (given, *held))
            if not is_piece and _size(new[0]) == size:
                returned = None
            else:
                returned = held[0] if len(held) == 1 else given
        after = handed[new[0]] if returned is None else graph_text(returned)
        if after != before:
            compilation.logs["rewritten"] = [after]
            if returned is not None:
                outer.append((compilation, returned))
                is_lazy = getattr(returned, "_needs_recompile", lambda: False)()
                compilation.is_stale = not is_lazy and returned.code == code != _code_for(returned)
        return result

    with Patch.BACKEND.wrap(watched), Patch.PRE_GRAD.wrap(noting), Patch.AOT.wrap(noting):
        yield
    # Only now, since a backend may compile each piece at its first call.
    for compilation, module in outer:
        compilation.raw_pieces = [
            name
            for name, child in module.named_children()
            if child not in handed and "forward" not in vars(child)
        ]


def _size(module: GraphModule) -> int:
    return sum(node.op == "placeholder" for node in module.graph.nodes)


def _code_for(module: GraphModule) -> str:
    return module.graph.python_code("self").src


def _held_by(result: Any) -> list[GraphModule]:
    """The modules that a closure, a partial or an object holds."""
    owner = getattr(result, "__self__", result)
    values = [*getattr(owner, "__dict__", {}).values()]
    if isinstance(owner, torch.nn.Module):
        values += owner.children()
    elif isinstance(result, functools.partial):
        values += [result.func, *result.args, *result.keywords.values()]
    elif inspect.isfunction(result):
        with suppress(ValueError):  # An empty cell.
            values += inspect.getclosurevars(result).nonlocals.values()
    owners = (each.__self__ if inspect.ismethod(each) else each for each in values)
    return list(dict.fromkeys(each for each in owners if isinstance(each, GraphModule)))

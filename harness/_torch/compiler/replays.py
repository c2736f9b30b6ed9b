"""Stops Inductor after its passes, and runs the graph op by op in place of generated code."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from harness._torch.patches import Patch

Listener = Callable[[GraphModule], None]
_listeners: list[Listener] = []


class _PassesDone(BaseException):
    """Ends a compile after its passes. Inductor would wrap an Exception."""


@contextmanager
def without_codegen(stopped: Listener) -> Iterator[None]:
    """Has `intercepting_inductor` replay every graph, and show `stopped` its final form."""
    _listeners.append(stopped)
    try:
        yield
    finally:
        _listeners.pop()


@contextmanager
def intercepting_inductor(around: Callable[..., Any], stopped: Listener) -> Iterator[None]:
    """Calls `around` for each graph. One with Triton kernels on the CPU can only be replayed."""
    from torch._functorch._aot_autograd.utils import make_boxed_func

    stops: list[bool] = []

    def stopping(run_passes: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        is_last = stops and stops.pop()  # It calls itself for subgraphs.
        run_passes(*args, **kwargs)
        if is_last:
            raise _PassesDone

    def replaying(compile_graph: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        stops[:] = [bool(_listeners) or _launches_triton_on_cpu(module)]
        try:
            return compile_graph(module, *args, **kwargs)
        except _PassesDone:
            module.recompile()
            for listener in (stopped, *_listeners):
                listener(module)
            return make_boxed_func(module.forward)

    compile_graph = functools.partial(replaying, Patch.COMPILE_GRAPH.original)
    with (
        Patch.POST_GRAD.wrap(stopping),
        Patch.COMPILE_GRAPH.replace(functools.partial(around, compile_graph)),
    ):
        yield


def _launches_triton_on_cpu(module: GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return any(
        isinstance(value := operand.meta.get("val"), torch.Tensor) and value.is_cpu
        for graph in graphs
        for node in graph.nodes
        if getattr(node.target, "__name__", "").startswith("triton_kernel_wrapper")
        for operand in node.all_input_nodes
    )

"""Sees each frame that Dynamo compiles for a program, and stands between it and its graph."""

from __future__ import annotations

import logging
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from harness._torch.compiler.capture import graph_break_in, tapping
from harness._torch.compiler.guards import AllGuards
from harness._torch.compiler.traced_graph import Frame, TracedGraph, as_given
from harness._torch.isolation import assigned_settings
from harness._torch.patches import Patch

_Callable = Callable[..., Any]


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
        traced = None
        with guarded():
            traced = TracedGraph.of(frame, given, *as_given(output.compiler_fn), output)
            hits = _cache_hits()
        compiled = call_backend(output, given, *args)
        if traced:
            with guarded():
                return stand_in(replace(traced, is_from_cache=_cache_hits() > hits), compiled)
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


def _cache_hits() -> int:
    counters = torch._dynamo.utils.counters
    # Not by index, which would add keys that the program's own tests may list.
    pairs = ("aot_autograd", "autograd_cache_hit"), ("inductor", "fxgraph_cache_hit")
    return sum(counters[group].get(name, 0) for group, name in pairs if group in counters)

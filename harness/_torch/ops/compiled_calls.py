"""Turns a mode on for just the compiled graphs: not for Dynamo, which would skip their frames."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from harness._torch import gradient_hooks
from harness._torch.ops.dispatching import EveryOp, is_tracing
from harness._torch.patches import Patch
from harness._torch.pytree import tree_leaves

Compiled = Callable[..., Any]


def call_under(mode: EveryOp, compiled: Compiled, args: Sequence[object]) -> Any:
    """Calls a compiled graph under the mode, which is on again for that call's backward pass."""
    if is_tracing():
        return compiled(*args)
    start = torch._C._autograd._get_sequence_nr()
    with mode.pushed():
        result = compiled(*args)
    made = range(start, torch._C._autograd._get_sequence_nr())
    if made and gradient_hooks.can_be_watched():
        push, pop = (
            torch.compiler.disable(functools.partial(_hook, x))
            for x in (mode.turn_on, mode.turn_off)
        )
        tensors = (x for x in (*tree_leaves(result), *args) if isinstance(x, torch.Tensor))
        pending, seen = [each.grad_fn for each in tensors], set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node._sequence_nr() in made:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                # If the node raises, the engine puts the thread's modes back itself.
                node.register_prehook(push)
                node.register_hook(pop)
    return result


def _hook(switch: Callable[[], None], *_: object) -> None:
    switch()


@contextmanager
def graphs_under(mode: EveryOp) -> Iterator[None]:
    """Has the graphs that are compiled in this context called under the mode, while it lasts."""
    modes = [mode]

    def compiling(call_backend: Any, output: Any, *args: Any) -> Any:
        compiled = call_backend(output, *args)
        if output.export:
            return compiled
        return lambda *args: call_under(modes[0], compiled, args) if modes else compiled(*args)

    try:
        with Patch.BACKEND.wrap(compiling):
            yield
    finally:
        modes.clear()

"""Stops Inductor after its passes, and runs the graph op by op in place of generated code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch.fx import GraphModule


class _PassesDone(BaseException):
    """Inductor would wrap an Exception."""


@contextmanager
def without_codegen(
    wanted: Callable[[GraphModule], bool], stopped: Callable[[GraphModule], None]
) -> Iterator[None]:
    """`wanted` is asked about each graph, and `stopped` is shown its final form."""
    import torch._inductor.compile_fx as inductor
    from torch._functorch._aot_autograd.utils import make_boxed_func

    run_passes, compile_graph = inductor._recursive_post_grad_passes, inductor._compile_fx_inner
    stops: list[bool] = []

    def stopping(*args: Any, **kwargs: Any) -> None:
        is_last = stops and stops.pop()  # It calls itself for subgraphs.
        run_passes(*args, **kwargs)
        if is_last:
            raise _PassesDone

    def replaying(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        is_wanted = wanted(module)
        stops[:] = [is_wanted]
        try:
            return compile_graph(module, *args, **kwargs)
        except _PassesDone:
            if not is_wanted:
                raise
            module.recompile()
            stopped(module)
            return make_boxed_func(module.forward)

    with mock.patch.multiple(
        inductor, _recursive_post_grad_passes=stopping, _compile_fx_inner=replaying
    ):
        yield

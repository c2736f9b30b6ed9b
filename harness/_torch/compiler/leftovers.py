"""Frees what outlives `torch.compiler.reset()`, and so would grow with each compile."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch._dynamo.guards
import torch._dynamo.utils
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from harness._torch.patches import Patch


@contextmanager
def forgetting_compiles() -> Iterator[None]:
    """Resets the compiler on the way out. A name that this torch lacks only costs its memory."""
    tracked: list[list[object]] = []

    def noting(initialize: Any, environment: ShapeEnv, **options: Any) -> None:
        if isinstance(fakes := options.get("tracked_fakes"), list):
            tracked.append(fakes)
        initialize(environment, **options)

    try:
        with Patch.SHAPES.wrap(noting):
            yield
    finally:
        torch.compiler.reset()
        for fakes in tracked:
            fakes.clear()  # Their sizes point back through C++, where the collector cannot look.
        for method in vars(ShapeEnv).values():
            if hasattr(method, "cache_clear"):  # Its keys hold every environment.
                method.cache_clear()
        getattr(torch._dynamo.utils.get_metrics_context(), "_edits", []).clear()
        _release_guards()


def _release_guards() -> None:
    """Frees guards that wait for an op's death, to drop code that is dropped already."""
    for finalizer, info in list(getattr(weakref.finalize, "_registry", {}).items()):
        waiting = getattr(getattr(info.func, "func", None), "__self__", None)
        if isinstance(waiting, torch._dynamo.guards.CheckFunctionManager):
            finalizer.detach()

"""Captures torch's graph logs without changing what the user's own logging shows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._guards import CompileContext, TracingContext
from torch._logging._internal import log_registry

from harness.graphs.compilation import Compilation
from harness.graphs.parse import strip_colour

# Artifact name: the stage that it logs, and at which level.
_ARTIFACTS = {
    "graph_code": ("dynamo", logging.DEBUG),
    "aot_graphs": ("aot", logging.INFO),
    "post_grad_graphs": ("post_grad", logging.DEBUG),
}


class Capture:
    """The forward graphs of the compiled function, by compile, and the raw log."""

    def __init__(self) -> None:
        self._by_id: dict[Any, Compilation] = {}
        self._records: list[str] = []
        self.in_backward = False

    @property
    def compilations(self) -> list[Compilation]:
        return list(self._by_id.values())

    @property
    def log(self) -> str:
        return "\n".join(self._records)

    def add(self, stage: str, message: str) -> None:
        text = strip_colour(message)
        if not text.startswith("TRACED GRAPH"):
            return  # aot_graphs also logs metadata.
        compile_id = CompileContext.current_compile_id()
        first_id = next(iter(self._by_id), compile_id)
        if compile_id and first_id and compile_id.frame_id != first_id.frame_id:
            return  # A kernel that uses torch.compile itself.
        self._records.append(text)
        if stage == "dynamo":
            # When Dynamo restarts a compile, this replaces the abandoned attempt.
            self._by_id[compile_id] = Compilation({stage: [text]}, _made_symbols())
        elif self._by_id and not self.in_backward and "= Backward graph" not in text:
            self.compilations[-1].logs.setdefault(stage, []).append(text)


def _made_symbols() -> bool:
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
    return bool(shapes and shapes.var_to_range)


@contextmanager
def capturing() -> Iterator[Capture]:
    # A logger exists once its module is imported. That takes seconds, so collection does not.
    import torch._dynamo.output_graph
    import torch._functorch.aot_autograd
    import torch._inductor.compile_fx

    capture = Capture()
    with ExitStack() as stack:
        # Loggers are found by artifact, since their modules move between versions.
        for name in log_registry.get_artifact_log_qnames():
            if artifact := _ARTIFACTS.get(name.rpartition(".__")[2]):
                stack.enter_context(_tapped(logging.getLogger(name), *artifact, capture))
        inductor = torch._inductor.compile_fx
        watched = _watching_inductor(inductor._compile_fx_inner, capture)
        stack.enter_context(mock.patch.object(inductor, "_compile_fx_inner", watched))
        yield capture


@contextmanager
def _tapped(logger: logging.Logger, stage: str, level: int, capture: Capture) -> Iterator[None]:
    # Unlike a handler, this works under logging.disable and dictConfig, and keeps TORCH_LOGS as is.
    user_wants, pass_on = logger.isEnabledFor, logger.handle

    def handle(record: logging.LogRecord) -> None:
        capture.add(stage, record.getMessage())
        if user_wants(record.levelno):
            pass_on(record)

    def is_enabled(asked: int) -> bool:
        return asked >= level or user_wants(asked)

    with mock.patch.multiple(logger, isEnabledFor=is_enabled, handle=handle):
        yield


def _watching_inductor(compile_graph: Callable[..., Any], capture: Capture) -> Callable[..., Any]:
    def watched(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        # The post-grad log does not say whether a graph is the backward one.
        capture.in_backward = bool(kwargs.get("is_backward"))
        try:
            if torch._dynamo.utils.count_calls(module.graph) == 0:
                # Inductor logs nothing for an empty graph, which must not look like a lost log.
                text = module.print_readable(False, include_stride=True, include_device=True)
                capture.add("post_grad", f"TRACED GRAPH\n ===== AFTER POST GRAD =====\n {text}")
            return compile_graph(module, *args, **kwargs)
        finally:
            capture.in_backward = False

    return watched

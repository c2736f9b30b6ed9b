"""Stands between Inductor and each of its graph passes, the user's included."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from harness._torch.compiler.settings import CONFIGS

_PRE_GRAD = "pre_grad_custom_pass"


@dataclass(frozen=True)
class Pass:
    phase: str  # "pre-grad", "joint-graph" or "post-grad"
    name: str
    # For one of the user's passes, `name` is the setting that holds it and this is its own name.
    users: str = ""


# Gets the pass, its graph and a function that runs it, and returns that function's result.
AroundPass = Callable[[Pass, torch.fx.Graph, Callable[[], Any]], Any]


@contextmanager
def intercepting_passes(around: AroundPass) -> Iterator[None]:
    """`around` is not told of the passes that another pass runs."""
    import torch._inductor.compile_fx as inductor
    from torch._inductor.fx_passes.pre_grad import pre_grad_passes

    busy = False

    def outermost(step: Pass, graph: torch.fx.Graph, run: Callable[[], Any]) -> Any:
        nonlocal busy
        if busy:
            return run()
        busy = True
        try:
            return around(step, graph, run)
        finally:
            busy = False

    with ExitStack() as stack:
        for name in ("apply_graph_pass", "apply_gm_pass"):
            observed = _observed(getattr(GraphTransformObserver, name), outermost)
            stack.enter_context(mock.patch.object(GraphTransformObserver, name, observed))
        # Older versions call the user's pre-grad pass past the observer.
        if _PRE_GRAD not in pre_grad_passes.__code__.co_consts:
            wrapped = _with_pre_grad_pass(inductor.pre_grad_passes, outermost)  # type: ignore[attr-defined]
            stack.enter_context(mock.patch.object(inductor, "pre_grad_passes", wrapped))
        yield


def _observed(apply: Callable[..., Any], around: AroundPass) -> Callable[..., Any]:
    def observed(observer: Any, function: Callable[..., Any]) -> Any:
        if observer.subsystem is None and "custom" not in observer.passname:
            return apply(observer, function)
        step = _identify(observer.subsystem or "pre_grad", observer.passname, function)
        return around(step, observer.gm.graph, lambda: apply(observer, function))

    return observed


def _identify(subsystem: str, name: str, function: Any) -> Pass:
    phase = subsystem.removesuffix("_passes").replace("_", "-")
    while isinstance(function, functools.partial):
        function = function.func
    own_name = getattr(function, "__name__", type(function).__name__)
    if own_name == "group_batch_fusion_passes":  # torch runs it under the custom pass's name.
        return Pass(phase, own_name)
    return Pass(phase, name, own_name if "custom" in name else "")


def _with_pre_grad_pass(run: Callable[..., Any], around: AroundPass) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        config = CONFIGS["inductor"]
        custom = config.pre_grad_custom_pass
        if not callable(custom):
            return run(*args, **kwargs)
        step = _identify("pre_grad", _PRE_GRAD, custom)

        def observed(graph: torch.fx.Graph) -> Any:
            return around(step, graph, lambda: custom(graph))

        observed.__name__ = step.users
        with config.patch(pre_grad_custom_pass=observed):
            return run(*args, **kwargs)

    return wrapped

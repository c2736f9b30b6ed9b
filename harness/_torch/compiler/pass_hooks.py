"""Stands between Inductor and each of its graph passes, the user's included."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.compiler.settings import CONFIGS
from harness._torch.patches import Patch

_PRE_GRAD, _EARLY = "pre_grad_custom_pass", "early_patterns"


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
    """Calls `around` for each pass, but not for those that another pass runs."""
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

    def observed(apply: Callable[..., Any], observer: Any, function: Callable[..., Any]) -> Any:
        if observer.subsystem is None and "custom" not in observer.passname:
            return apply(observer, function)
        step = _identify(observer.subsystem or "pre_grad", observer.passname, function)
        return outermost(step, observer.gm.graph, lambda: apply(observer, function))

    def unobserved(apply: Callable[..., Any], patterns: Any, graph: Any) -> Any:
        home = sys.modules.get("torch._inductor.fx_passes.joint_graph")
        if patterns is not getattr(home, _EARLY, None):
            return apply(patterns, graph)
        step = Pass("joint-graph", _EARLY)
        return outermost(step, getattr(graph, "graph", graph), lambda: apply(patterns, graph)) or 0

    # Older versions call the user's pre-grad pass past the observer.
    is_old = _PRE_GRAD not in pre_grad_passes.__code__.co_consts
    late = functools.partial(_with_pre_grad_pass, outermost)
    pre_grad = Patch.OLD_PRE_GRAD.wrap(late) if is_old else nullcontext()
    with (
        Patch.GRAPH_PASS.wrap(observed),
        Patch.MODULE_PASS.wrap(observed),
        Patch.PATTERNS.wrap(unobserved),
        pre_grad,
    ):
        yield


def _identify(subsystem: str, name: str, function: Any) -> Pass:
    phase = subsystem.removesuffix("_passes").replace("_", "-")
    while isinstance(function, functools.partial):
        function = function.func
    own_name = getattr(function, "__name__", type(function).__name__)
    if own_name == "group_batch_fusion_passes":  # torch runs it under the custom pass's name.
        return Pass(phase, own_name)
    return Pass(phase, name, own_name if "custom" in name else "")


def _with_pre_grad_pass(around: AroundPass, run: Any, *args: Any, **kwargs: Any) -> Any:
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

"""Runs Inductor with only some of its passes, and runs the resulting graph op by op."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from harness._torch.settings import CONFIGS

NO_OP_REMOVAL, REINPLACING = "remove_noop_ops", "reinplace_inplaceable_ops"


@dataclass(frozen=True)
class Pass:
    phase: str  # "pre-grad", "joint-graph" or "post-grad"
    name: str
    # For one of the user's passes, `name` is the setting that holds it and this is its own name.
    users: str = ""


@dataclass
class Replay:
    """What happened in a compile under `replaying`."""

    enabled: Collection[Pass] | None
    active: list[Pass] = field(default_factory=list)  # Those that changed a graph or raised.
    graphs: list[str] = field(default_factory=list)  # As they were run.
    _depth: int = 0

    def apply(self, step: Pass, graph: torch.fx.Graph, run: Callable[[], Any]) -> Any:
        if self._depth:
            return run()
        if self.enabled is not None and step not in self.enabled:
            return None
        before, after = str(graph), None
        self._depth += 1
        try:
            result = run()
            # Reinplacing only leaves marks, which a later pass acts on.
            after = None if step.name == REINPLACING else str(graph)
            return result
        finally:
            self._depth -= 1
            if after != before and step not in self.active:
                self.active.append(step)

    @property
    def ladder(self) -> list[Pass]:
        """The passes, in an order in which each prefix leaves a graph that means the same.

        Reinplacing removes write-backs that only the later decompositions make needless.
        """
        names = [step.name for step in self.active]
        at = names.index(REINPLACING) if REINPLACING in names else len(names)
        later = sorted(self.active[at:], key=lambda step: not step.name.startswith("decompose_"))
        return self.active[:at] + later


class _PassesDone(BaseException):
    """Inductor would wrap an Exception."""


@contextmanager
def replaying(enabled: Collection[Pass] | None) -> Iterator[Replay]:
    """Uses the switches of torch's compiler bisector. None enables every pass.

    The bisector itself still generates code after skipping a pass, so it cannot tell a pass from
    code generation, and it takes the crash that follows a skipped decomposition for the fault.
    """
    import torch._inductor.compile_fx as inductor

    replay = Replay(enabled)
    with ExitStack() as stack:
        for name in ("apply_graph_pass", "apply_gm_pass"):
            switched = _switched(getattr(GraphTransformObserver, name), replay)
            stack.enter_context(mock.patch.object(GraphTransformObserver, name, switched))
        for name, wrap in (
            ("pre_grad_passes", _switching_pre_grad_pass),
            ("_recursive_post_grad_passes", _stopping),
            ("_compile_fx_inner", _interpreting),
        ):
            wrapped = wrap(getattr(inductor, name), replay)
            stack.enter_context(mock.patch.object(inductor, name, wrapped))
        yield replay


def _switched(apply: Callable[..., Any], replay: Replay) -> Callable[..., Any]:
    def switched(observer: Any, function: Callable[..., Any]) -> Any:
        if observer.subsystem is None and "custom" not in observer.passname:
            return apply(observer, function)
        step = _identify(observer.subsystem or "pre_grad", observer.passname, function)
        return replay.apply(step, observer.gm.graph, lambda: apply(observer, function))

    return switched


def _identify(subsystem: str, name: str, function: Any) -> Pass:
    phase = subsystem.removesuffix("_passes").replace("_", "-")
    while isinstance(function, functools.partial):
        function = function.func
    own_name = getattr(function, "__name__", type(function).__name__)
    if own_name == "group_batch_fusion_passes":  # torch runs it under the custom pass's name.
        return Pass(phase, own_name)
    return Pass(phase, name, own_name if "custom" in name else "")


def _switching_pre_grad_pass(run: Callable[..., Any], replay: Replay) -> Callable[..., Any]:
    """Older versions call the user's pre-grad pass past the switch."""

    def switching(*args: Any, **kwargs: Any) -> Any:
        config = CONFIGS["inductor"]
        custom = config.pre_grad_custom_pass
        if not callable(custom):
            return run(*args, **kwargs)
        step = _identify("pre_grad", "pre_grad_custom_pass", custom)

        def switched(graph: torch.fx.Graph) -> Any:
            return replay.apply(step, graph, lambda: custom(graph))

        switched.__name__ = step.users
        with config.patch(pre_grad_custom_pass=switched):
            return run(*args, **kwargs)

    return switching


def _stopping(run: Callable[..., Any], replay: Replay) -> Callable[..., Any]:
    nested = False

    def stopping(*args: Any, **kwargs: Any) -> Any:
        nonlocal nested
        if nested:  # It calls itself for subgraphs.
            return run(*args, **kwargs)
        nested = True
        try:
            run(*args, **kwargs)
        finally:
            nested = False
        raise _PassesDone

    return stopping


def _interpreting(compile_graph: Callable[..., Any], replay: Replay) -> Callable[..., Any]:
    from torch._functorch.aot_autograd import make_boxed_func

    def interpreting(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        try:
            return compile_graph(module, *args, **kwargs)
        except _PassesDone:
            module.recompile()
            text = module.print_readable(False, include_stride=True, include_device=True)
            replay.graphs.append(text)
            return make_boxed_func(module.forward)

    return interpreting


def bisect_lowerings(is_right: Callable[[], bool]) -> str:
    """The node at which generating code starts to go wrong, if torch's bisector finds one."""
    from torch._inductor import compiler_bisector as bisector

    only_lowerings = {"inductor": [bisector.BisectSubsystem("lowerings")]}
    with (
        mock.patch.dict(bisector.BACKENDS, only_lowerings, clear=True),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        found = bisector.CompilerBisector.do_bisect(is_right)
    return (found.debug_info or "") if found else ""

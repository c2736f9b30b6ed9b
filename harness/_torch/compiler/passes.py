"""Runs Inductor with only some of its passes, and runs the resulting graph op by op."""

import contextlib
import inspect
import io
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.compiler.pass_hooks import Pass, intercepting_passes
from harness._torch.compiler.printing import graph_text
from harness._torch.compiler.replays import without_codegen
from harness._torch.patches import Patch

NO_OP_REMOVAL, REINPLACING = "remove_noop_ops", "reinplace_inplaceable_ops"


@dataclass
class Replay:
    """What happened in a compile under `replaying`."""

    enabled: Collection[Pass] | None
    active: list[Pass] = field(default_factory=list)  # Those that changed a graph or raised.
    graphs: list[str] = field(default_factory=list)  # As they were run.
    patterns: dict[Pass, list[str]] = field(default_factory=dict)  # Those that have fired.
    without_pattern: str = ""
    _running: Pass | None = None

    def fire(self, apply: Callable[..., Any], entry: Any, *args: Any, **kwargs: Any) -> Any:
        name = _name_of(entry)
        if self._running and name not in self.patterns.setdefault(self._running, []):
            self.patterns[self._running].append(name)
        return None if name == self.without_pattern else apply(entry, *args, **kwargs)

    def apply(self, step: Pass, graph: torch.fx.Graph, run: Callable[[], Any]) -> Any:
        if self.enabled is not None and step not in self.enabled:
            if step.name == REINPLACING:
                _keep_every_copy(graph)
            return None
        before, after, self._running = str(graph), None, step
        try:
            result = run()
            # Reinplacing only leaves marks, which a later pass acts on.
            after = None if step.name == REINPLACING else str(graph)
            return result
        finally:
            self._running = None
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


def _name_of(entry: Any) -> str:
    """The name of a pattern's handler, or of the function that it searches for."""
    if handler := getattr(entry, "handler", None):
        return str(getattr(handler, "__name__", type(handler).__name__))
    search = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    return str(getattr(getattr(search, "func", search), "__name__", "a replacement"))


def _keep_every_copy(graph: torch.fx.Graph) -> None:
    """Marks every written tensor to be copied. With no marks, older versions copy nothing."""
    for node in graph.nodes:
        if getattr(node.target, "__name__", "").startswith("auto_functionalized"):
            bases = node.kwargs.get("_all_bases")
            copied = range(len(bases)) if isinstance(bases, list | tuple) else node.kwargs
            node.meta["only_clone_these_tensors"] = list(copied)


@contextmanager
def replaying(enabled: Collection[Pass] | None, without_pattern: str = "") -> Iterator[Replay]:
    """Runs only the `enabled` passes, or with None all, and generates no code.

    torch's bisector still generates code after skipping a pass, so it cannot tell a pass from
    code generation, and it takes the crash that follows a skipped decomposition for the fault.
    """
    replay = Replay(enabled, without_pattern=without_pattern)
    with (
        Patch.HANDLER.wrap(replay.fire),
        Patch.LOWERING.wrap(replay.fire),
        Patch.REPLACEMENT.wrap(replay.fire),
        intercepting_passes(replay.apply),
        without_codegen(lambda module: replay.graphs.append(graph_text(module))),
    ):
        yield replay


def skipping(step: Pass) -> AbstractContextManager[None]:
    """Leaves one pass out of a compile that is otherwise whole."""
    without = Replay([])

    def around(each: Pass, graph: torch.fx.Graph, run: Callable[[], Any]) -> Any:
        return without.apply(each, graph, run) if each == step else run()

    return intercepting_passes(around)


def bisect_lowerings(is_right: Callable[[], bool]) -> str:
    """The node at which generating code starts to go wrong, if torch's bisector finds one."""
    from torch._inductor import compiler_bisector as bisector

    only_lowerings = {"inductor": [bisector.BisectSubsystem("lowerings")]}
    with Patch.BISECTOR.replace(only_lowerings), contextlib.redirect_stdout(io.StringIO()):
        found = bisector.CompilerBisector.do_bisect(is_right)
    return (found.debug_info or "") if found else ""

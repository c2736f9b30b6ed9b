"""Runs the function through `torch.compile`, with one of torch's backends or the user's.

torch is imported in the methods, so that xdist's controller can read the table of runners.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from harness.graphs.compilation import Compilation
from harness.model.findings import Finding
from harness.model.modes import AXIS_WORDS, Mode
from harness.model.unchecked import Unchecked
from harness.runners.runner import Function, Runner, Settings, Suspect

_NEW_CACHE = """
import os, tempfile
os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()"""
_WARM_CACHE = """
import os, subprocess, sys, tempfile
if sys.argv[1:] != ["first"]:  # An earlier process fills the cache.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    subprocess.run([sys.executable, __file__, "first"], capture_output=True)"""


@dataclass(frozen=True, kw_only=True)
class TorchCompile(Runner):
    backend: str | Function

    def options(self, settings: Settings) -> dict[str, Any]:
        """The arguments of `torch.compile`."""
        if self.is_automatic:
            return {} if self.backend == "inductor" else {"backend": self.backend}
        # `dynamic=True` would make every size symbolic, and so drown the one that is marked.
        is_marked = settings.mode.dynamic and settings.inputs.is_marked_dynamic
        dynamic = None if is_marked else settings.mode.dynamic
        fullgraph = not settings.allows_graph_breaks
        return {"backend": self.backend, "dynamic": dynamic, "fullgraph": fullgraph}

    @contextmanager
    def configured(self, settings: Settings) -> Iterator[None]:
        from harness._torch.compiler.caches import caching_in
        from harness._torch.compiler.settings import configured

        calls = 2 * settings.inputs.calls  # An expectation may make them a second time.
        with (
            configured(settings.v2, calls, settings.configs, self.uses_caches),
            caching_in(self.cache_folder) if self.uses_caches else nullcontext(),
        ):
            yield

    def wrap(self, function: Function, settings: Settings) -> Function:
        import torch

        compiled: Function = torch.compile(function, **self.options(settings))
        return compiled

    def source(self, settings: Settings, expression: Callable[[object], str]) -> list[str]:
        options = (f"{name}={expression(each)}" for name, each in self.options(settings).items())
        return [*self.settings_source(settings, expression), f"torch.compile({', '.join(options)})"]

    def settings_source(self, settings: Settings, expression: Callable[[object], str]) -> list[str]:
        from harness._torch.compiler.settings import settings_as_code

        assignments = [
            *settings_as_code(settings.v2, settings.configs, self.uses_caches, expression)
        ]
        if not self.uses_caches:
            return assignments
        return [*assignments, _WARM_CACHE if self.restarts else _NEW_CACHE]

    def confirm(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[Finding]:
        from harness.runners.confirm import ineffective_settings, missing_graphs

        missing = missing_graphs(compilations, self)
        return [missing] if missing else ineffective_settings(compilations, settings, self)

    def notes(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[str]:
        from harness.runners.confirm import notes_on_shapes

        return notes_on_shapes(compilations, settings)

    def unchecked(self, compilations: Sequence[Compilation], mode: Mode) -> Iterable[Unchecked]:
        from harness.runners.confirm import overridden_by_torch

        return overridden_by_torch(compilations, mode)


_TRACED = 'It is wrong with backend="eager" too, which runs just what Dynamo traced.'
_FUNCTIONAL = "The traced graph is right, and the one that AOTAutograd makes of it is not."
_PARTS = "aot_eager is right, and it is wrong with Inductor's decompositions and partitioner."
_REST = "Its decompositions are right, and it is wrong with each pass that can be skipped left out."

DYNAMO_ALONE = TorchCompile(
    name="eager",
    backend="eager",
    stages=["dynamo"],
    suspect=Suspect("dynamo", "Dynamo", [_TRACED], ["dynamo"]),
)
AOT_EAGER = TorchCompile(
    name="aot_eager",
    backend="aot_eager",
    stages=["aot"],
    simpler=DYNAMO_ALONE,
    suspect=Suspect("functionalization", "functionalization", [_FUNCTIONAL], ["aot"]),
    may_use_inductor=False,
)
DECOMPOSED = TorchCompile(
    name="aot_eager_decomp_partition",
    backend="aot_eager_decomp_partition",
    stages=["aot"],
    simpler=AOT_EAGER,
    suspect=Suspect("decomposition", "the decompositions or the partitioner", [_PARTS], ["aot"]),
    may_use_inductor=False,
)
INDUCTOR = TorchCompile(
    name="inductor",
    backend="inductor",
    stages=["aot", "post_grad"],
    simpler=DECOMPOSED,
    suspect=Suspect("unknown", "Inductor, at no step that could be singled out", [_REST], ["aot"]),
)
_TORCHS_OWN = {each.name: each for each in (AOT_EAGER, DECOMPOSED, INDUCTOR)}


def runner_for(backend: str | Function) -> TorchCompile:
    """The runner of a case's `backend=`."""
    named: Any = backend
    while isinstance(named, functools.partial):
        named = named.func
    name = named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__)
    word = re.sub(r"\W+", "_", name).strip("_") or "backend"
    if word in (*AXIS_WORDS, "all"):
        word += "_backend"
    if isinstance(backend, str) and backend in _TORCHS_OWN:
        return replace(_TORCHS_OWN[backend], name=word, backend=backend, may_rewrite=True)
    reason, graphs = "torch's own backends get this right.", ["dynamo", "rewritten"]
    suspect = Suspect("backend", f"your backend, {word}", [reason], graphs, is_torchs=False)
    return TorchCompile(
        name=word, backend=backend, simpler=INDUCTOR, suspect=suspect, may_rewrite=True
    )

"""Captures what torch logs and counts as it compiles, and leaves the user's own logging alone."""

import functools
import importlib
import logging
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext
from torch._logging._internal import log_registry

from harness._torch.compiler.backends import watching_backend
from harness._torch.compiler.caches import aot_cache_hits, watching_lookups
from harness._torch.compiler.counters import inductor_counters
from harness._torch.compiler.node_notes import notes_on, size_sources
from harness._torch.compiler.pass_hooks import Pass, intercepting_passes
from harness._torch.compiler.printing import as_logged, graph_text, with_stable_names
from harness._torch.compiler.replays import intercepting_inductor
from harness._torch.patches import Patch
from harness.graphs.compilation import Compilation, Lookup, PassRun
from harness.graphs.notes import with_notes
from harness.graphs.parse import strip_colour
from harness.model.moved_names import UnsupportedTorchError

# Artifact name: the stage that it logs, and at which level.
_ARTIFACTS = {
    "graph_code": ("dynamo", logging.DEBUG),
    "aot_graphs": ("aot", logging.INFO),
    "post_grad_graphs": ("post_grad", logging.DEBUG),
}
_BREAK = re.compile(
    r"Graph break.* in user code at (.+)\n"
    r"(?:Graph Break Reason: )?(?:Encountered graph break when .*\s+)?(.*)"
)
_Listener = Callable[[logging.LogRecord], None]
_active: list["Capture"] = []


class Capture:
    """The graphs of the compiled function, by compile, and the raw log."""

    def __init__(self, allows_breaks: bool) -> None:
        self.call = 0  # Which call of the function is running.
        self.breaks: dict[str, str] = {}  # The reason, by file and line.
        self.is_replay = False  # Whether a post-grad graph ran in place of Inductor's code.
        self.after_backward: Callable[[], None] = lambda: None  # Inductor may compile it late.
        self._allows_breaks = allows_breaks
        self._by_id: dict[Any, Compilation] = {}
        self._foreign: set[Any] = set()
        self._records: list[str] = []
        self._reasons: list[str] = []
        self._in_backward = False
        self._counted, self._aot_hits = inductor_counters(), aot_cache_hits()
        self._is_exporting = False

    @property
    def compilations(self) -> list[Compilation]:
        return list(self._by_id.values())

    @property
    def log(self) -> str:
        return "\n".join(self._records)

    def of_compile(self, compile_id: object) -> Compilation | None:
        return self._by_id.get(compile_id)

    def current(self) -> Compilation | None:
        """The compilation that is going on. A backward graph or a piece may come long after it."""
        compile_id = CompileContext.current_compile_id()
        if self._is_exporting or self._is_foreign(compile_id) or not self._by_id:
            return None
        return self._by_id.get(compile_id) or self.compilations[-1]

    def _is_foreign(self, compile_id: Any) -> bool:
        """Whether a kernel uses torch.compile itself."""
        if self._allows_breaks:
            return compile_id in self._foreign
        first = next(iter(self._by_id), compile_id)
        if isinstance(first, int):  # No compile of Dynamo's.
            return compile_id is not None
        return bool(compile_id and first and compile_id.frame_id != first.frame_id)

    def add_record(self, stage: str, record: logging.LogRecord) -> None:
        printed = []

        def noting(show: Callable[..., str], module: Any, *args: Any, **kwargs: Any) -> str:
            printed.append(module)
            return show(module, *args, **kwargs)

        with Patch.PRINT.wrap(noting):  # torch prints a graph only when its record is read.
            message = record.getMessage()
        self._add(stage, message, printed[0] if printed else None)

    def _add(self, stage: str, message: str, module: torch.fx.GraphModule | None) -> None:
        text, compile_id = strip_colour(message), CompileContext.current_compile_id()
        if stage == "dynamo" and self._allows_breaks and _is_inside_an_op():
            self._foreign.add(compile_id)
        # aot_graphs also logs metadata.
        if not text.startswith("TRACED GRAPH") or self._is_foreign(compile_id):
            return
        # Exporting has steps of its own, whose graphs say nothing new.
        if self._is_exporting or (stage == "aot" and self._has_exported()):
            return
        if stage != "dynamo" and not self._by_id:  # The user's compile does without Dynamo.
            self._by_id[0] = Compilation(call=self.call)
        self._records.append(text)
        if module is None:
            raise UnsupportedTorchError(f"the {stage} log is not printed by print_readable")
        notes = notes_on(module)
        notes.sizes = size_sources() if stage == "dynamo" else {}
        text = with_notes(with_stable_names(text), notes)
        if stage == "dynamo":
            self.count()
            # When Dynamo restarts a compile, this replaces the abandoned attempt.
            logs, frame = {stage: [text]}, getattr(compile_id, "frame_id", 0)
            self._by_id[compile_id] = Compilation(
                logs, _made_symbols(), self.call, self._reasons, frame
            )
        elif compilation := self.current():
            is_backward = self._in_backward or "= Backward graph" in text.split("\n", 2)[1]
            compilation.logs.setdefault(stage + ("_backward" if is_backward else ""), []).append(
                text
            )

    def _has_exported(self) -> bool:
        return any("export" in each.logs for each in self.compilations)

    def add_export(
        self, module: torch.fx.GraphModule, names: dict[str, str], arguments: Sequence[str]
    ) -> None:
        self.count()
        self._records.append(f"TRACED GRAPH\n ===== EXPORTED =====\n {as_logged(module)}")
        logs = {"export": [graph_text(module)]}
        compilation = Compilation(logs, call=self.call, names=names, arguments=arguments)
        self._by_id[len(self._by_id)] = compilation

    def add_lookup(self, lookup: Lookup) -> None:
        if compilation := self.current():
            compilation.lookups.append(lookup)

    def add_break(self, record: logging.LogRecord) -> None:
        # A break inside a helper is met again for each of its callers.
        if (found := graph_break_in(record)) and not _is_inside_an_op():
            self.breaks.setdefault(*found)

    def count(self) -> None:
        """Gives the last compile what was counted since, unless that was for a backward graph."""
        earlier, self._counted = self._counted, inductor_counters()
        hits, self._aot_hits = self._aot_hits, aot_cache_hits()
        if self._by_id and not self._in_backward:
            self.compilations[-1].counters.update(self._counted - earlier)
            self.compilations[-1].is_untraced |= self._aot_hits > hits

    def around_pass(self, step: Pass, graph: torch.fx.Graph, run: Callable[[], Any]) -> Any:
        from harness._torch.compiler import patterns

        compilation, module = self.current(), graph.owning_module
        if not (step.users and compilation and module) or self._in_backward:
            return run()
        before, counted = graph_text(module), inductor_counters()
        with patterns.noting_matchers() as matchers:
            result = run()
        matches = (inductor_counters() - counted)["pattern_matcher_count"]
        reasons = patterns.misses(matchers, graph)
        compilation.add_pass(PassRun(step.name, before, graph_text(module), matches, reasons))
        return result

    def around_inductor(self, compile_graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        # The post-grad log does not say whether a graph is the backward one.
        self.count()
        self._in_backward = bool(kwargs.get("is_backward"))
        try:
            if torch._dynamo.utils.count_calls(module.graph) == 0:
                # Inductor logs nothing for an empty graph, which must not look like a lost log.
                self._add_post_grad(module)
            return compile_graph(module, *args, **kwargs)
        finally:
            self.count()
            was_backward, self._in_backward = self._in_backward, False
            if was_backward:
                self.after_backward()

    def _add_post_grad(self, module: torch.fx.GraphModule) -> None:
        title = "TRACED GRAPH\n ===== AFTER POST GRAD =====\n "
        self._add("post_grad", title + as_logged(module), module)

    def add_replay(self, module: torch.fx.GraphModule) -> None:
        self.is_replay = True
        self._add_post_grad(module)

    def around_cuda_graph(self, replay: Any, *args: Any) -> Any:
        if self._by_id:
            self.compilations[-1].cuda_graph_replays += 1
        return replay(*args)

    def around_recompile(self, find_reasons: Any, *args: Any, **kwargs: Any) -> Any:
        self._reasons = find_reasons(*args, **kwargs)
        return self._reasons


def active_capture() -> Capture:
    return _active[-1]


@contextmanager
def exporting() -> Iterator[None]:
    """Leaves out the graphs that torch logs on its way to an exported program."""
    capture = active_capture()
    capture._is_exporting = True
    try:
        yield
    finally:
        capture._is_exporting = False


def graph_break_in(record: logging.LogRecord) -> tuple[str, str] | None:
    """The file and line of a graph break, and its reason."""
    found = _BREAK.match(record.getMessage())
    return (found[1], found[2]) if found else None


def _is_inside_an_op() -> bool:
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_filename == torch._ops.__file__ for frame, _ in frames)


def _made_symbols() -> bool:
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
    return bool(shapes and shapes.var_to_range)


@contextmanager
def capturing(allows_breaks: bool = False, may_rewrite: bool = False) -> Iterator[Capture]:
    # A logger exists once its module is imported. That takes seconds, so collection does not.
    for module in ("_dynamo.output_graph", "_functorch.aot_autograd", "_inductor.compile_fx"):
        importlib.import_module(f"torch.{module}")
    capture = Capture(allows_breaks)
    listeners: dict[str, tuple[int, _Listener]] = {
        name: (level, functools.partial(capture.add_record, stage))
        for name, (stage, level) in _ARTIFACTS.items()
    }
    if allows_breaks:
        listeners["graph_breaks"] = logging.DEBUG, capture.add_break
    with ExitStack() as stack:
        stack.enter_context(tapping(listeners))
        stack.enter_context(intercepting_inductor(capture.around_inductor, capture.add_replay))
        stack.enter_context(Patch.RECOMPILE.wrap(capture.around_recompile))
        stack.enter_context(intercepting_passes(capture.around_pass))
        stack.enter_context(Patch.CUDA_GRAPH.wrap(capture.around_cuda_graph))
        stack.enter_context(watching_lookups(capture.add_lookup))
        _active.append(capture)
        stack.callback(_active.pop)
        if may_rewrite:
            stack.enter_context(watching_backend(capture.current))
        yield capture
        capture.count()


@contextmanager
def tapping(listeners: Mapping[str, tuple[int, _Listener]]) -> Iterator[None]:
    """Gives each listener the records of an artifact of TORCH_LOGS, from its level on."""
    with ExitStack() as stack:
        # Loggers are found by artifact, since their modules move between versions.
        loggers = {log: log.rpartition(".__")[2] for log in log_registry.get_artifact_log_qnames()}
        if missing := listeners.keys() - loggers.values():
            raise UnsupportedTorchError(f"torch._logging has no artifact {min(missing)!r}")
        for name, artifact in loggers.items():
            if artifact in listeners:
                stack.enter_context(_tapped(logging.getLogger(name), *listeners[artifact]))
        yield


@contextmanager
def _tapped(logger: logging.Logger, level: int, listen: _Listener) -> Iterator[None]:
    # Unlike a handler, this works under logging.disable and dictConfig, and keeps TORCH_LOGS as is.
    user_wants, pass_on = logger.isEnabledFor, logger.handle

    def handle(record: logging.LogRecord) -> None:
        listen(record)
        if user_wants(record.levelno):
            pass_on(record)

    def is_enabled(asked: int) -> bool:
        return asked >= level or user_wants(asked)

    with Patch.LOG_LEVEL.replace(is_enabled, logger), Patch.LOG_RECORD.replace(handle, logger):
        yield


@functools.cache
def can_see_graph_breaks() -> bool:
    """Whether a capture sees a break that is known to happen. If not, none proves nothing."""

    def broken(x: torch.Tensor) -> torch.Tensor:
        torch._dynamo.graph_break()
        return x + 1

    with capturing(allows_breaks=True) as capture:
        torch.compile(broken, backend="eager")(torch.ones(1, device="cpu"))
    return bool(capture.breaks)

"""Makes a case of a watched graph and its real arguments, and runs it in a confined process.

That gives a finding its stage, its likeness and its reproducer, and leaves the program's own
compiles and caches alone.
"""

from __future__ import annotations

import contextvars
import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from harness._torch.call_context import GradAndAutocastState
from harness._torch.compiler.graph_source import graph_source
from harness._torch.compiler.node_notes import ORIGINAL_PLACES
from harness._torch.compiler.settings import CONFIGS, V2_SETTING
from harness._torch.compiler.traced_graph import TracedGraph
from harness._torch.isolation import assign_settings
from harness._torch.ops.library import Op
from harness._torch.pytree import tree_leaves
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.check import judge_cell
from harness.api.options import parse_options
from harness.capture.frozen_args import CannotFreezeError, FrozenArgs
from harness.checks.cell_run import run_cell
from harness.checks.verdict import CellResult
from harness.diagnose.blame import UNKNOWN
from harness.diagnose.casts import EMULATE
from harness.diagnose.explaining import (
    Known,
    explain,
    reproducer_beside,
    whole_reproducer,
    worst_first,
)
from harness.diagnose.minimal import can_shrink, is_large, seconds_to_shrink, small_form
from harness.diagnose.reproducer.confirming import Reproducer
from harness.diagnose.shrinking.graph_programs import GraphText
from harness.diagnose.shrinking.program import Call
from harness.engine.cell import Cell
from harness.engine.generated_code import run_source
from harness.execute.choosing import safest_executor, start_compiler
from harness.execute.confined import ConfinedExecutor
from harness.execute.executor import TIMEOUT
from harness.execute.trials import Trial, run_trial
from harness.goldens.paths import file_stems
from harness.model.errors import DeclarationError, first_line
from harness.model.findings import Blame, Failure, failures_by_kind
from harness.model.modes import WATCH, Mode
from harness.model.outcome import Outcome
from harness.model.raising import InternalError, UserCodeError, users_code
from harness.model.watch_options import WatchOptions
from harness.results.graph_record import GraphRecord
from harness.runners.runner import Suspect
from harness.runners.stock import RESTART
from harness.watching.process_state import WatchOnce

_LOADER = """
def load_arguments(file):
    storages, described = torch.load(file, weights_only=True)
    made = []
    for each in described:
        if "same_as" in each:
            made.append(made[each["same_as"]])
        elif "value" in each:
            made.append(each["value"])
        else:
            memory = storages[each["storage"]]
            tensor = torch.empty(0, dtype=each["dtype"], device=memory.device)
            tensor.set_(memory.untyped_storage(), *each["layout"])
            tensor.requires_grad_(each["requires_grad"])
            made.append(tensor.clone() if each["is_computed"] else tensor)
    return tuple(made)

def make_inputs():
"""
# Dynamo cannot trace all that it writes. It can leave the graph to the backend as one call.
_UNTRACED = """
def untraced_{name}(*args):
    return {name}(*args)
"""
_ALLOW = "    torch.compiler.allow_in_graph({name})\n"
_ONE_CALL = "    return load_arguments(ARGUMENTS[0])\n"
_SEQUENCE = "    for file in ARGUMENTS:\n        yield load_arguments(file)\n"
_FRESH = "A new compile of this graph is right for these arguments."
_CACHE = (
    "The program's came from a cache on disk. To see whether that matters, run it with "
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES=1."
)
_UNKNOWN = Suspect(
    UNKNOWN, "", [_FRESH, "The fault needs something else that the program has done."], (), False
)


@dataclass(frozen=True)
class Replayed:
    failures: Sequence[Failure] = ()  # The replay's own miscompiles.
    problem: str = ""  # Why it says nothing. It follows "since".
    explanation: str = ""
    blame: Blame | None = None
    dropped_casts: Sequence[str] = ()  # A note, if there is no failure.


@dataclass(frozen=True)
class GraphReplay:
    name: str
    text: GraphText
    options: Mapping[str, Any]  # Those of a case.
    settings: Mapping[tuple[str, str], object]
    is_from_cache: bool
    call_state: GradAndAutocastState
    is_v2: bool
    ops: Sequence[Op]  # The source only names them, and the other process may lack them.

    @classmethod
    def of(cls, graph: TracedGraph, call_state: GradAndAutocastState, blame: bool) -> GraphReplay:
        name = re.sub(r"\W", "", graph.frame.code.co_name) + "_graph"
        settings = graph.frame.settings
        configs = {
            word: {key: x for (home, key), x in settings.items() if home == config.__name__}
            for word, config in CONFIGS.items()
        }
        configs["inductor"] |= graph.options
        for own in (V2_SETTING, "fallback_random", "compile_threads"):
            configs["inductor"].pop(own, None)
        words = [
            "dynamic" if graph.is_dynamic else "static",
            "v2" if graph.setting(V2_SETTING) else "v1",
            "inference" if call_state.inference else "default",
        ]
        options = {f"{word}_config": each for word, each in configs.items()} | {
            "backend": graph.backend,
            "modes": "-".join(words),
            "autocast": call_state.autocast_dtype,
            "blame": blame,
        }
        homes = {config.__name__ for config in CONFIGS.values()}
        others = {key: each for key, each in settings.items() if key[0] not in homes}
        return cls(
            name,
            GraphText(*graph_source(graph.module, name)),
            options,
            others,
            graph.is_from_cache,
            call_state,
            bool(graph.setting(V2_SETTING)),
            graph.custom_ops,
        )

    def run(
        self,
        calls: Sequence[FrozenArgs],
        found: Sequence[Failure],
        options: WatchOptions,
        while_waiting: Callable[[], None],
        watch_once: WatchOnce | None = None,
        problem: str = "",
    ) -> Replayed:
        """Replays the last call. If that is right, tries what else explains what was `found`.

        With `watch_once` it first tries a watch, which costs less than a case and blames nothing.
        If a `problem` keeps the whole graph from running there, only parts of it are tried.
        """
        described = []
        try:
            described = [] if problem else [_describe(x, self.call_state.grad) for x in calls]
        except CannotFreezeError as error:
            problem = str(error)
        if problem and not self._may_shrink(found):
            return Replayed(problem=problem)
        try:
            with self._saved(described, Path(options.reproducers)) as (folder, files):
                executor = ConfinedExecutor([str(folder)])
                executor.folder, executor.while_waiting = Path(options.folder), while_waiting
                task = functools.partial(self._try, files, found, watch_once, options.memory)
                if problem:
                    outline = self.text.outline(calls[-1], self.call_state.grad)
                    task = functools.partial(self._from_shapes, outline, folder, found, problem)
                with closing(executor):
                    outcome = run_trial(Trial(task), executor, TIMEOUT + 4 * seconds_to_shrink())
        except OSError as error:
            return Replayed(problem=f"it raised {first_line(error)}")
        reason = outcome.reason.removesuffix(".")
        return outcome.value or Replayed(problem=reason[:1].lower() + reason[1:])

    def _may_shrink(self, found: Sequence[Failure]) -> bool:
        is_wrong = CellResult(list(found)).miscompiles
        return bool(is_wrong and self.options["blame"] and seconds_to_shrink())

    @contextmanager
    def _saved(self, calls: Sequence[Any], root: Path) -> Iterator[tuple[Path, list[Path]]]:
        """Writes the arguments to a new folder, where they stay if a reproducer comes to lie."""
        root.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{file_stems([self.name])[0]}-", dir=root))
        try:
            files = [folder / f"arguments_{index}.pt" for index in range(len(calls))]
            for call, file in zip(calls, files, strict=True):
                torch.save(call, file)
            yield folder, files
        finally:
            for file in () if any(folder.glob("*.py")) else list(folder.glob("*.pt")):
                file.unlink()
            if not any(folder.iterdir()):
                folder.rmdir()

    def _try(
        self, files: list[Path], found: Sequence[Failure], watch_once: WatchOnce | None, memory: int
    ) -> Outcome[Replayed]:
        if watch_once:
            with suppress(UserCodeError):
                # A context of its own, since no watch sees what runs for the harness.
                call = functools.partial(self._call, files[-1])
                records = contextvars.Context().run(watch_once, call, memory)
                if (wrong := [x for each in records for x in each.findings]) or _are_whole(records):
                    return Outcome(value=Replayed(failures_by_kind(wrong, Mode(WATCH))))
        assign_settings(self.settings)
        ORIGINAL_PLACES.update(self.text.places)
        try:
            is_by_part = self._may_shrink(found) and is_large([self.text.source])
            if is_by_part and (by_part := self._from_data(files, found)):
                return Outcome(value=by_part)
            replayed = self._judge(files, files[0].parent, found, is_traced=True)
            if replayed.problem:
                replayed = self._judge(files, files[0].parent, found, is_traced=False)
        except (OSError, DeclarationError) as error:  # Not every compile is one that a case can be.
            return Outcome.not_checked(f"it raised {first_line(error)}")
        return Outcome(value=replayed)

    def _from_data(self, files: list[Path], found: Sequence[Failure]) -> Replayed | None:
        """Explains the finding by a part of the graph, if one shows it."""
        cell, folder = self._cell(files, is_traced=True), files[0].parent
        if not can_shrink(cell):
            return None
        made = cell.spec.inputs[0].factory()
        calls = [self.text.call(args, True) for args in (made if files[1:] else [made])]
        program = self.text.program(calls, cell)
        safest_executor().warm_up(start_compiler, cell.runner.may_use_inductor)
        result = CellResult(list(found))
        first = worst_first(result.miscompiles)[0]
        write = functools.partial(_whole_reproducer, cell.in_brief(first), folder)
        with reproducer_beside(write) as whole:
            small = small_form(cell, result, first, [program])
            return _by_part(cell, result, folder, Known(small, whole)) if small.failing else None

    def _from_shapes(
        self, outline: Call, folder: Path, found: Sequence[Failure], problem: str
    ) -> Outcome[Replayed]:
        assign_settings(self.settings)
        try:
            cell = self._cell([], is_traced=True)
        except DeclarationError:
            return Outcome(value=Replayed(problem=problem))
        if any(getattr(each, "device", "") == "cuda" for each in outline.values()):
            cell = replace(cell, spec=replace(cell.spec, device="cuda"))
        program = self.text.program([outline], cell, has_data=False)
        result = CellResult(list(found), skipped=problem)
        small = small_form(cell, result, worst_first(result.miscompiles)[0], [program])
        if not small.failing:
            return Outcome(value=Replayed(problem=f"{problem}, and {small.problem}"))
        whole = Reproducer("", f"The whole graph has no reproducer, since {problem}.")
        return Outcome(value=_by_part(cell, result, folder, Known(small, lambda: whole)))

    def _call(self, file: Path) -> None:
        """Compiles the graph with eager's random numbers, and goes through it both ways."""
        scope = self._scope([file], is_traced=True)
        ORIGINAL_PLACES.update(self.text.places)
        assign_settings(self.settings)
        is_dynamic = self.options["modes"].startswith("dynamic")
        own = {"inductor": {"fallback_random": True, V2_SETTING: self.is_v2}}
        with ExitStack() as stack, users_code():
            for word, config in CONFIGS.items():
                stack.enter_context(
                    config.patch(self.options[f"{word}_config"] | own.get(word, {}))
                )
            stack.enter_context(interpreting_triton("cpu"))
            args, backend = scope["make_inputs"](), self.options["backend"]
            compiled = torch.compile(
                scope[self.name], backend=backend, fullgraph=True, dynamic=is_dynamic
            )
            with self.call_state.entered():
                results = tree_leaves([compiled(*args), args])
            if roots := [each for each in results if getattr(each, "grad_fn", None)]:
                torch.autograd.backward(roots, [torch.randn_like(each) for each in roots])

    def _judge(
        self, files: list[Path], folder: Path, found: Sequence[Failure], is_traced: bool
    ) -> Replayed:
        for tried in [files[-1:], files][: len(files)]:
            cell = self._cell(tried, is_traced)
            result = _unless_internal(judge_cell(cell, lambda: folder))
            if problem := _problem_of(result, found):
                return Replayed(problem=problem)
            if wrong := [each for each in result.failures if each.findings[0].is_miscompile]:
                return _explained(wrong)
        if not found:
            return Replayed(dropped_casts=[each for each in result.notes if EMULATE in each])
        unknown = CellResult(list(found), log=result.log, suspect=_UNKNOWN)
        if self.is_from_cache and RESTART.suspect:
            # A new compile differs from the program's in more than that, so it proves nothing.
            unknown.suspect = replace(_UNKNOWN, details=[*_UNKNOWN.details, _CACHE])
            suspect = replace(RESTART.suspect, details=[_FRESH, _CACHE])
            cached = CellResult(list(found), log=result.log, suspect=suspect)
            mode = Mode(RESTART.name, grad=cell.mode.grad)
            explain(replace(cell, mode=mode, runner=RESTART), cached, None)
            if any(each.blame and each.blame.looks_like for each in cached.failures):
                return replace(_explained(_unless_internal(cached).failures), failures=())
        explain(cell, unknown, None)
        return replace(_explained(_unless_internal(unknown).failures), failures=())

    def _scope(self, files: Sequence[Path], is_traced: bool) -> dict[str, Any]:
        wrapper, allow = (
            "" if is_traced else x.format(name=self.name) for x in (_UNTRACED, _ALLOW)
        )
        calls = _SEQUENCE if files[1:] else _ONE_CALL
        source = f"{self.text.source}\n{wrapper}{_LOADER}{allow}{calls}"
        names = {**self.text.scope, "ARGUMENTS": list(map(str, files))}
        return run_source(source, "watched", names)

    def _cell(self, files: Sequence[Path], is_traced: bool) -> Cell:
        scope = self._scope(files, is_traced)
        (spec,) = parse_options(scope["make_inputs"], self.options, extra=())
        if any(x.is_cuda for file in files[-1:] for x in torch.load(file, weights_only=True)[0]):
            spec = replace(spec, device="cuda")
        (cell,) = spec.cells(
            scope.get(f"untraced_{self.name}", scope[self.name]), self.name
        ).values()
        return cell


def _by_part(cell: Cell, result: CellResult, folder: Path, known: Known) -> Replayed:
    explain(cell, result, lambda: folder, given=known)
    return _explained(_unless_internal(result).failures)


def _whole_reproducer(cell: Cell, folder: Path) -> Reproducer:
    result = run_cell(cell)
    if wrong := worst_first(result.miscompiles):
        return whole_reproducer(cell, wrong[0], folder)
    why = result.skipped.removesuffix(".") or "by itself it shows no such fault"
    return Reproducer("", f"The whole graph has no reproducer: {why}.")


def _are_whole(records: Sequence[GraphRecord]) -> bool:
    gaps = {entry.code for each in records for entry in each.unchecked} - {"noise", "uninitialised"}
    return bool(records) and all(each.checked for each in records) and not gaps


def _unless_internal(result: CellResult) -> CellResult:
    for failure in result.failures:
        if failure.is_internal:
            raise InternalError(failure.findings[0])
    return result


def _problem_of(result: CellResult, found: Sequence[Failure]) -> str:
    """Why the replay is no evidence: not every graph can be traced a second time."""
    crash = next((each for each in result.findings if each.kind == "crash"), None)
    is_sought = crash and crash.is_verdict and any(each.kind == "crash" for each in found)
    if crash and not is_sought and not any(each.kind == "contract" for each in result.findings):
        return f"it cannot be compiled by itself ({crash.observed or crash.headline})"
    return result.skipped


def _explained(failures: Sequence[Failure]) -> Replayed:
    added = (x.message.removeprefix(Failure.of(x.findings).message) for x in failures)
    return Replayed(failures, "", "".join(added).strip(), failures[0].blame)


def _is_ordinary(kind: type) -> bool:
    """What a subclass of Parameter does, Dynamo has written into the graph."""
    return kind is torch.Tensor or issubclass(kind, torch.nn.Parameter)


def _describe(arguments: FrozenArgs, has_gradients: bool) -> Any:
    """Returns what `load_arguments` reads. torch.save alone refuses two dtypes in one storage."""
    names, views = list(arguments.values), arguments.views
    described: list[dict[str, object]] = []
    for name, value in arguments.values.items():
        traits, view = arguments.traits.get(name), views.get(name)
        if isinstance(value, int | float | str | None):
            described.append({"value": value})
        elif traits and traits.first_path != name and traits.first_path in names:
            described.append({"same_as": names.index(traits.first_path)})
        elif traits and view and _is_ordinary(traits.kind):
            is_tracked = name in arguments.grads and has_gradients
            described.append(
                {
                    "storage": view.storage,
                    "dtype": view.dtype,
                    "layout": (view.offset, view.shape, view.strides),
                    "requires_grad": is_tracked,
                    "is_computed": is_tracked and not traits.is_leaf,
                }
            )
        else:
            kind = traits.kind if traits else type(value)
            raise CannotFreezeError(f"`{name}` is a {kind.__name__}, which cannot be saved")
    devices = {view.storage: view.device for view in views.values()}
    return [arguments.bytes_of(at).to(devices[at]) for at in sorted(devices)], described

"""Runs one cell, and holds it against eager, its mode and its expectations."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness._torch.compiler.capture import Capture, capturing
from harness._torch.compiler.settings import is_compiled, overridden
from harness._torch.isolation import dispatch_state_restored, isolated
from harness._torch.ops.compiled_calls import graphs_under
from harness._torch.triton.interpreter import interpreting_triton
from harness.checkpoints.recording import Recording
from harness.checks.contracts import rules
from harness.checks.judge import find_differences
from harness.checks.layer_by_layer import with_stretches
from harness.checks.sharing import run_or_serve, shared_eager_run
from harness.checks.side_effects import EFFECT, unwatched
from harness.checks.staleness import with_reuse
from harness.checks.verdict import CellResult
from harness.compare.comparison import strays
from harness.engine.arguments import Arguments
from harness.engine.call_recorder import UnrepeatableInputsError
from harness.engine.cell import Cell, Compiled, Expectation
from harness.engine.crashes import cell_death, compiled_crash, is_refusal, not_refused
from harness.engine.play import Observation, PlayError, play
from harness.engine.survey import survey
from harness.execute.choosing import safest_executor, start_compiler
from harness.execute.trials import Trial, run_trial
from harness.graphs.compilation import Printout
from harness.graphs.parse import UnreadableGraphError
from harness.model.errors import NotApplicableError, display_path, first_line
from harness.model.findings import EAGER_RAISED, NOT_REFUSED, Finding, paragraph
from harness.model.outcome import Outcome
from harness.model.report import INTERPRETED, REPLAYED, TRITON_NOTES, Coverage, count
from harness.model.unchecked import Unchecked
from harness.runners.runner import Settings
from harness.subjects.eager_cell import EagerCell, run_eager
from harness.subjects.overflows import with_overflows
from harness.system.heap import collecting_only_new_objects, with_room_for_frames


def run_cell_safely(cell: Cell, breaches: Sequence[Finding]) -> CellResult:
    """Runs the cell in another process, or not at all, if it is known to endanger this one."""
    run = functools.partial(with_room_for_frames, lambda: run_cell(cell, breaches, shares=True))
    codes, executor = {each.code for each in breaches}, safest_executor()
    # A miscompile that is known to write wrongly may write past a buffer.
    is_marked = any({"output", "mutation"} & set(bug.kinds) for bug in cell.known_bugs)
    if not (codes & rules.CORRUPTING or (is_marked and cell.runner.generates_code)):
        return run_or_serve(cell, run)
    # Where even eager writes out of bounds, there is no reference to compare with.
    if codes & rules.OUT_OF_BOUNDS:
        why = "The mode was not run, since the op could corrupt memory."
        result = CellResult(unchecked=[Unchecked("not_run", why)])
        return result.judged(cell.mode, breaches, cell.known_bugs)
    executor.warm_up(start_compiler, cell.runner.may_use_inductor)
    outcome = run_trial(cell_trial(run), executor)
    if outcome.value and not executor.copies_process:
        # A new process has imported the case's modules, but knows nothing of what ran since.
        broken = next((each for each in outcome.value.findings if each.at_fault == "case"), None)
        if broken and not breaches and _runs_in_eager(cell):
            why = f"It needs a process of its own, and there {broken.observed}"
            outcome = Outcome.not_checked(why)
    return result_of(cell, outcome, breaches)


def compiled_though_refused(cell: Cell, result: CellResult) -> tuple[Cell, CellResult]:
    """If eager has raised, and compiled code does not, returns the cell and result that show it."""
    if [each.code for each in result.findings] != [EAGER_RAISED] or cell.consensus.is_shared:
        return cell, result
    refused, executor = replace(cell, is_refused=True), safest_executor()
    if not executor.isolates:  # What eager has refused may be an index out of bounds.
        return cell, result
    executor.warm_up(start_compiler, cell.runner.may_use_inductor)
    own = run_trial(cell_trial(functools.partial(run_cell, refused)), executor).value
    found = (x for each in (*own.failures, *own.known) for x in each.findings) if own else ()
    return (refused, own) if own and any(x.code == NOT_REFUSED for x in found) else (cell, result)


def _runs_in_eager(cell: Cell) -> bool:
    with interpreting_triton(cell.spec.device), isolated():
        return not isinstance(run_eager(cell), Finding)


def cell_trial(run: Callable[[], CellResult]) -> Trial[CellResult]:
    return Trial(lambda: Outcome(value=run()), cell_death)


def result_of(cell: Cell, outcome: Outcome[Any], breaches: Sequence[Finding] = ()) -> CellResult:
    """Returns the result that a cell's trial has brought, or makes one of how it ended."""
    if isinstance(outcome.value, CellResult):
        return outcome.value
    if outcome.reason:
        marks = cell.known_bugs if breaches else []
        return CellResult.not_run(outcome.reason).judged(cell.mode, breaches, marks)
    return CellResult().judged(cell.mode, [*breaches, *outcome.findings], cell.known_bugs)


def run_cell(cell: Cell, breaches: Sequence[Finding] = (), shares: bool = False) -> CellResult:
    """Runs the cell in this process. `breaches` of its ops' contracts count as its own findings.

    Only a cell's own run `shares` eager's with others. A rerun may change what eager does.
    """
    with collecting_only_new_objects(), interpreting_triton(cell.spec.device) as triton, isolated():
        # What Triton's interpreter notes in a run is part of that cell's verdict.
        shared = functools.partial(shared_eager_run, may_keep=lambda: not triton.launches)
        run = _CellRun(cell, shared if shares else run_eager)
        found, reason = [], ""
        try:
            found = run.findings()
        except NotApplicableError as error:
            reason = str(error)
    reason = (triton.unsound and f"{triton.unsound}, so this needs a GPU.") or reason
    if reason := cell.consensus.first(reason):
        return CellResult.not_run(reason).judged(cell.mode, breaches, [])
    result, overruns = run.result, map(rules.triton_overrun, sorted(triton.overruns))
    if triton.launches:
        result.triton = result.triton or INTERPRETED
        result.notes.append(TRITON_NOTES[result.triton])
    result.unchecked += [Unchecked("replayed", text) for text in sorted(triton.not_built)]
    if result.triton == REPLAYED:
        result.unchecked.append(Unchecked("replayed", TRITON_NOTES[REPLAYED]))
    if cell.spec.cuda_graphs and cell.spec.device == "cpu":
        result.unchecked.append(Unchecked("mode", "On the CPU there are no CUDA graphs."))
    # An op that writes behind its schema is dropped for that reason, which has been said.
    broken = {each.op for each in breaches}
    found = [each for each in found if each.code != EFFECT or each.op not in broken]
    found = cell.consensus.findings([*overruns, *found])
    result = cell.consensus.result(result, found)
    result.notes = list(dict.fromkeys(result.notes))
    return result.judged(cell.mode, [*breaches, *found], cell.known_bugs)


def _not_as_written(cell: Cell) -> Iterator[str]:
    """What the case asks of the compiler, and the mode sets aside."""
    if is_compiled(cell.target):
        yield (
            "The case is already compiled, and each mode compiles the function inside it anew, "
            "without those options. To test that compile, pass the plain function and compile=."
        )
    if names := overridden(cell.spec.configs, cell.runner.uses_caches):
        advice = " The modes `stock` and `restart`, and compile=, run with torch's local caches on."
        advice *= not cell.runner.uses_caches
        yield f"This mode overrides {', '.join(names)} with False.{advice}"


@dataclass
class _CellRun:
    cell: Cell
    reference: Callable[[Cell], Observation | Finding]
    result: CellResult = field(default_factory=CellResult)
    # What the compiled run leaves:
    seen: Observation = field(default_factory=Observation)
    recording: Recording = field(default_factory=Recording)
    compiled: Compiled | None = None
    observed: dict[Expectation, object] = field(default_factory=dict)

    def findings(self) -> list[Finding]:
        cut_short = survey(self.cell)
        if self.cell.is_refused:
            return self._unrefused()
        eager = self.reference(self.cell)
        if isinstance(eager, Finding):
            return [eager]
        self._list_gaps(eager, cut_short)
        self.result.argument_order = eager.inputs.order
        settings = self.cell.settings(eager.inputs)
        with dispatch_state_restored():
            if stop := self._run_compiled(eager, settings):
                gc.collect()
        if self.cell.consensus.any(stop and stop.at_fault == "setup"):
            return [stop] if stop else []
        differences, coverage = self._differences(eager)
        self.recording.close()
        self.result.coverage = coverage
        if coverage.recorded < coverage.checkpoints:
            self.result.notes.append(str(coverage))
        found = with_reuse(self.cell, differences.findings, self.result.compilations)
        self.result.strays = sum(map(strays, eager.calls, self.seen.calls))
        self.result.notes += differences.notes
        self.result.unchecked += differences.unchecked
        if stop:
            # A call that left a module's state wrong is the news, not that the next can't start.
            return found if found and stop.at_fault == "case" else [stop, *found]
        try:
            found += self._judge_graphs(settings)
        except UnreadableGraphError as error:
            headline = f"The harness cannot read a graph that torch logged: {error}"
            found.append(Finding("crash", "unreadable_graph", headline, at_fault="setup"))
        return found

    def _unrefused(self) -> list[Finding]:
        cell = self.cell
        try:
            cell.play_eager()
        except PlayError as error:
            refusal = error
        else:
            return []
        if not is_refusal(refusal):
            return []
        settings, made = cell.settings(refusal.done.inputs), cell.scenario.up_to(refusal.call)
        wrap = functools.partial(cell.runner.wrap, settings=settings)
        with dispatch_state_restored(), capturing(True, cell.runner.may_rewrite) as capture:
            try:
                with cell.runner.configured(settings):
                    play(made, wrap, records=False)
            except PlayError:
                return []
            finally:
                self.result.log, self.result.compilations = capture.log, capture.compilations
        self.result.argument_order = refusal.done.inputs.order
        return [replace(not_refused(refusal.error, made.label(refusal.call)), call=refusal.call)]

    def _differences(self, eager: Observation) -> tuple[Outcome, Coverage]:
        cell, seen = self.cell, self.seen
        if cell.spec.tolerance.is_brief:
            return find_differences(cell, eager, seen), Coverage()
        if not any(each.is_guess for each in cell.scenario.calls):
            return with_stretches(
                find_differences(cell, eager, seen), cell, eager, seen, self.recording
            )
        # The ends alone, since only there is it known which values an overflow has reached.
        marked = with_overflows(EagerCell.observed(cell, eager))
        return find_differences(cell, replace(eager, calls=tuple(marked)), seen), Coverage()

    def _list_gaps(self, eager: Observation, cut_short: PlayError | None) -> None:
        cell, result = self.cell, self.result
        remarks = [call.remark for call in eager.calls if call.remark]
        result.notes += remarks
        # Inference has no gradients to miss, unless no other mode of the case checks them.
        if not cell.mode.inference or all(mode.inference for mode in cell.spec.modes):
            result.unchecked += [Unchecked("gradient", text) for text in remarks]
        if cut_short and cut_short.call < len(eager.calls):
            cause = f"since eager raises while it is watched: {first_line(cut_short.error)}"
            result.unchecked.append(Unchecked("state", f"No hidden state was looked for, {cause}"))
            result.unchecked.append(Unchecked("contract", f"Not every call was examined, {cause}"))
        places = {view.device.type for call in eager.calls for view in call.after.views.values()}
        if cell.spec.device != "cpu" and cell.spec.device not in places:
            text = f"No tensor of the case is on {cell.spec.device}, so nothing ran there."
            result.unchecked.append(Unchecked("mode", text))
        result.unchecked += unwatched(cell.scenario.state)
        result.unchecked += [Unchecked("mode", text) for text in _not_as_written(cell)]

    def _run_compiled(self, eager: Observation, settings: Settings) -> Finding | None:
        """Makes the compiled calls, and returns what stopped them, if anything."""
        runner = self.cell.runner
        with capturing(settings.allows_graph_breaks, runner.may_rewrite) as capture:
            try:
                with runner.configured(settings):
                    self._play(eager, settings, capture)
            except PlayError as stop:
                self.seen = self.seen if self.compiled else stop.done
                if isinstance(stop.error, NotApplicableError):
                    raise stop.error from None
                if not isinstance(stop.error, UnrepeatableInputsError):
                    crash = compiled_crash(stop, self.cell.scenario)
                    return replace(crash, remedy=" ".join(_not_as_written(self.cell)))
                headline = f"The case is at fault: its inputs are not repeatable. {stop.error}."
                return Finding("crash", "unrepeatable_inputs", headline, at_fault="case")
            finally:
                self.result.log, self.result.triton = (
                    capture.log,
                    REPLAYED if capture.is_replay else "",
                )
                self.result.compilations = self.result.compilations or capture.compilations
                self.result.graph_breaks = dict(capture.breaks)
        return None

    def _play(self, eager: Observation, settings: Settings, capture: Capture) -> None:
        @contextmanager
        def numbering(arguments: Arguments) -> Iterator[None]:
            capture.call = self.recording.call = arguments.index
            yield

        wrap = functools.partial(self.cell.runner.wrap, settings=settings)
        # A CUDA graph would capture the copies, and its replay shows no call.
        has_graphs = settings.configs["inductor"].get("triton.cudagraphs")
        with nullcontext() if has_graphs else graphs_under(self.recording.mode):
            self.seen = play(self.cell.scenario, wrap, numbering, eager)
        self.result.compilations = capture.compilations
        self.compiled = Compiled(self.result.compilations, capture.breaks)
        # From the start again, since a module may have room for no more calls than eager made.
        again = functools.partial(play, self.cell.scenario, wrap, records=False)
        self.observed = {one: one.observe(self.compiled, again) for one in self.cell.expectations}

    def _judge_graphs(self, settings: Settings) -> Iterator[Finding]:
        cell, result, compilations = self.cell, self.result, self.result.compilations
        unconfirmed = list(cell.runner.confirm(compilations, settings))
        yield from unconfirmed
        if not self.compiled or cell.consensus.any(
            any(each.kind == "crash" for each in unconfirmed)
        ):
            return
        result.printout = Printout(compilations, cell.name, result.argument_order, cell.spec.device)
        result.graphs = result.printout.texts()
        result.notes += cell.runner.notes(compilations, settings)
        if cell.runner.is_automatic and (breaks := self.compiled.graph_breaks):
            places = (f"{display_path(Path(place))}: {why}" for place, why in breaks.items())
            result.notes.append(
                paragraph(f"The graph breaks in {count(len(breaks), 'place')}:", places)
            )
        result.unchecked += cell.runner.unchecked(compilations, cell.mode)
        for expectation, observed in self.observed.items():
            if found := expectation.judge(cell, replace(self.compiled, observed=observed)):
                yield found

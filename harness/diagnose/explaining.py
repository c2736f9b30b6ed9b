"""Adds to a failing cell's message its stage, what it looks like, and its scripts."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness._torch import devices
from harness.checks.stretch_findings import STRETCH
from harness.checks.verdict import CellResult
from harness.compare.elements import BIAS, ROUNDING, UNREPEATABLE, VALUES
from harness.diagnose.blame import CODEGEN, PASS, UNKNOWN, Locator
from harness.diagnose.casts import cause_in_casts
from harness.diagnose.catalogue import Entry, look_up
from harness.diagnose.kernel_blame import OP
from harness.diagnose.minimal import Minimal, Small, can_shrink, is_large, small_form, write_minimal
from harness.diagnose.reproducer.confirming import Reproducer, reproduce
from harness.diagnose.tracing import Trace
from harness.engine.cell import Cell
from harness.execute.choosing import safest_executor
from harness.execute.trials import Trial, trial_beside
from harness.goldens.paths import file_stems
from harness.graphs.canonical import display_op_name
from harness.model.findings import DIED, Blame, Failure, Finding, module_of, paragraph
from harness.model.outcome import Outcome
from harness.model.raising import InternalError, UserCodeError, harness_code
from harness.runners.runner import Suspect
from harness.runners.torch_compile import AOT_EAGER, INDUCTOR

_Folder = Callable[[], Path] | None  # For reproducers; None for none.
_POISONED = paragraph(
    "No stage is blamed, since a CUDA fault has left this process unable to run anything again",
    ["To find the kernel, rerun with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer."],
)
_OP = Suspect(OP, "your op", ["Mend its broken contract first: that may explain this."], (), False)


@dataclass(frozen=True)
class Known:
    """What the caller has worked out already."""

    small: Small | None = None
    reproducer: Callable[[], Reproducer] | None = None  # It waits for one that is being made.


def explain(
    cell: Cell,
    result: CellResult,
    folder: _Folder,
    op_is_broken: bool = False,
    only_if_new: bool = False,
    given: Known = Known(),
) -> None:
    """Adds to the result's failures. What takes seconds is done once for each cause in a case.

    With `only_if_new`, what looks like a known bug gets no script.
    """
    try:
        with harness_code():
            _Explaining(cell, result, folder, only_if_new, given).add_to_failures(op_is_broken)
    except UserCodeError as error:
        result.notes.append(f"The failure could not be traced further: eager raises {error}")
    except InternalError as error:  # It comes beside the failure, and not in its place.
        result.failures.append(Failure.of([error.finding]))


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: each.code in (ROUNDING, UNREPEATABLE))


def script_stem(cell: Cell, folder: Path) -> Path:
    return folder / file_stems([f"{cell.name}-{cell.label}"])[0]


def whole_reproducer(cell: Cell, finding: Finding, folder: Path) -> Reproducer:
    stem = script_stem(cell, folder)
    return reproduce(cell, finding, stem.with_name(f"{stem.name}.py"))


@dataclass
class _Explaining:
    cell: Cell
    result: CellResult
    folder: _Folder
    only_if_new: bool
    given: Known

    def add_to_failures(self, op_is_broken: bool) -> None:
        cell, result = self.cell, self.result
        others = [each for each in result.findings if each.is_verdict and not each.is_miscompile]
        if devices.is_poisoned():
            _append(result, result.findings, [_POISONED], Blame(UNKNOWN))
            return
        wrong = worst_first(result.miscompiles)
        # No stage is at fault for rounding, or for what eager itself does differently each time.
        if wrong and wrong[0].code not in (ROUNDING, UNREPEATABLE):
            suspect, small = _OP if op_is_broken else result.suspect, self.given.small
            if not (suspect or small) and self._is_large and can_shrink(cell):
                small = small_form(cell, result, wrong[0])
            suspect = suspect or (small and small.suspect) or Locator(cell, result).locate()
            if devices.is_poisoned():  # By one of the reruns.
                _append(result, result.findings, [_POISONED], Blame(UNKNOWN))
                return
            self._miscompile(wrong, suspect, small)
        if others and (known := self._look_up(cell, result, [""], others)):
            _append(result, others, known, None)

    @property
    def _is_large(self) -> bool:
        logs = [each.logs for each in self.result.compilations]
        return is_large([x for each in logs for x in each.get("dynamo", each.get("export", []))])

    def _miscompile(self, wrong: list[Finding], suspect: Suspect, small: Small | None) -> None:
        cell, result = self.cell, self.result
        if small and small.failing:  # What follows is asked of the small program.
            cell, result = small.failing.program.cell, small.failing.result
        culprit, details = suspect.culprit, list(suspect.details)
        casts = suspect.is_torchs and wrong[0].code in (VALUES, BIAS, STRETCH)
        details[:0] = filter(None, [cause_in_casts(cell, result)] if casts else [])
        stages = [suspect.step, culprit] if suspect.stage == PASS else [suspect.stage]
        found = worst_first(result.miscompiles)
        known = self._look_up(cell, result, stages, found) if suspect.is_torchs else []
        reproducer, minimal = Reproducer("", ""), Minimal()
        if self.folder and not (self.only_if_new and cell.consensus.any(known)):
            if suspect.stage == CODEGEN and cell.runner.can_skip_passes:
                lowering = self.cell.once(CODEGEN, Locator(cell, result).wrong_lowering)
                if lowering and lowering in result.log:
                    culprit, shown = lowering, display_op_name(lowering)
                    details.insert(1, f"torch's bisector points at the lowering of {shown}.")
            cause = suspect.stage, suspect.culprit, wrong[0].kind == "crash"
            write = functools.partial(self._scripts, self.folder, wrong[0], suspect, small, known)
            reproducer, minimal = self.cell.once(cause, write)
            details += filter(None, [reproducer.remark, minimal.remark])
        names, module = tuple(each.name for each in known), module_of(wrong)
        blame = Blame(suspect.stage, culprit, names, reproducer.path, module, minimal.path or None)
        place = suspect.place
        text = paragraph(
            f"It first goes wrong in {place}" if place else "No stage is blamed", details
        )
        _append(self.result, wrong, [text, *known], blame)

    def _scripts(
        self,
        folder: Callable[[], Path],
        finding: Finding,
        suspect: Suspect,
        small: Small | None,
        known: Sequence[Entry],
    ) -> tuple[Reproducer, Minimal]:
        cell = self.cell
        whole = functools.partial(whole_reproducer, cell, finding, folder())
        if not can_shrink(cell):
            return whole(), Minimal()
        with ExitStack() as stack:
            wait = self.given.reproducer or stack.enter_context(reproducer_beside(whole))
            small = small or small_form(cell, self.result, finding, known=suspect)
            minimal = write_minimal(small, script_stem(cell, folder()), known)
            return wait(), minimal

    def _look_up(
        self, cell: Cell, result: CellResult, stages: Sequence[str], findings: list[Finding]
    ) -> list[Entry]:
        """`cell` and `result` may be those of the small program."""
        # Any runner has the bugs of the parts that it uses.
        uses_inductor = cell.runner.generates_code or "post_grad" in result.logged_stages
        runner = (INDUCTOR if uses_inductor else AOT_EAGER).name
        modes = [self.cell.mode, mode := self.cell.mode.spelled_out()._replace(runner=runner)]
        modes += [mode._replace(shapes="dynamic")] if cell.runner.is_automatic else []
        call = findings[0].call if findings[0].code != DIED else 0
        trace = functools.cache(lambda: Trace.of(cell, call))
        return look_up(modes, stages, findings, result.log, trace)


@contextmanager
def reproducer_beside(write: Callable[[], Reproducer]) -> Iterator[Callable[[], Reproducer]]:
    """Has the whole program's script written and tried while the small one is worked on."""
    if not safest_executor().copies_process:
        yield write
        return

    def task() -> Outcome[Reproducer]:
        try:
            return Outcome(value=write())
        except UserCodeError as error:
            return Outcome.refused(f"eager raises {error}")

    def result(outcome: Outcome[Reproducer]) -> Reproducer:
        return outcome.value or Reproducer("", f"No reproducer was written: {outcome.reason}.")

    with trial_beside(Trial(task)) as wait:
        yield lambda: result(wait())


def _append(
    result: CellResult, findings: list[Finding], texts: Sequence[object], blame: Blame | None
) -> None:
    """Puts the texts after the last of the failures that they explain, and the blame on all."""
    kinds = {each.kind for each in findings}
    explained = [index for index, each in enumerate(result.failures) if each.kind in kinds]
    for index in explained:
        result.failures[index] = replace(result.failures[index], blame=blame)
    result.failures[explained[-1]] = result.failures[explained[-1]].followed_by(*texts)

"""Adds to a failing cell's message its stage, what it looks like, and a reproducer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from harness._torch import devices
from harness.checks.stretch_findings import STRETCH
from harness.checks.verdict import CellResult
from harness.compare.elements import BIAS, ROUNDING, UNREPEATABLE, VALUES
from harness.diagnose.blame import CODEGEN, UNKNOWN, Locator
from harness.diagnose.casts import cause_in_casts
from harness.diagnose.catalogue import Entry, look_up
from harness.diagnose.kernel_blame import OP
from harness.diagnose.reproducer.confirming import Reproducer, reproduce
from harness.diagnose.tracing import Trace
from harness.engine.cell import Cell
from harness.goldens.paths import file_stems
from harness.graphs.canonical import display_op_name
from harness.model.findings import DIED, Blame, Failure, Finding, module_of, paragraph
from harness.model.raising import InternalError, UserCodeError, harness_code
from harness.runners.runner import Suspect
from harness.runners.torch_compile import AOT_EAGER, INDUCTOR

_Folder = Callable[[], Path] | None  # For reproducers; None for none.
_POISONED = paragraph(
    "No stage is blamed, since a CUDA fault has left this process unable to run anything again",
    ["To find the kernel, rerun with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer."],
)
_OP = Suspect(OP, "your op", ["Mend its broken contract first: that may explain this."], (), False)


def explain(
    cell: Cell,
    result: CellResult,
    folder: _Folder,
    op_is_broken: bool = False,
    only_if_new: bool = False,
) -> None:
    """Adds to the result's failures. What takes seconds is done once for each cause in a case.

    With `only_if_new`, what looks like a known bug gets no reproducer.
    """
    try:
        with harness_code():
            _explain(cell, result, folder, op_is_broken, only_if_new)
    except UserCodeError as error:
        result.notes.append(f"The failure could not be traced further: eager raises {error}")
    except InternalError as error:  # It comes beside the failure, and not in its place.
        result.failures.append(Failure.of([error.finding]))


def _explain(
    cell: Cell, result: CellResult, folder: _Folder, op_is_broken: bool, only_if_new: bool
) -> None:
    others = [each for each in result.findings if each.is_verdict and not each.is_miscompile]
    if devices.is_poisoned():
        _append(result, result.findings, [_POISONED], Blame(UNKNOWN))
        return
    # No stage is at fault for rounding, or for what eager itself does differently each time.
    if any(each.code not in (ROUNDING, UNREPEATABLE) for each in result.miscompiles):
        suspect = _OP if op_is_broken else result.suspect or Locator(cell, result).locate()
        if devices.is_poisoned():  # By one of the reruns.
            _append(result, result.findings, [_POISONED], Blame(UNKNOWN))
            return
        _explain_miscompile(cell, result, suspect, folder, only_if_new)
    if others and (known := _look_up(cell, result, "", others)):
        _append(result, others, known, None)


def _explain_miscompile(
    cell: Cell, result: CellResult, suspect: Suspect, folder: _Folder, only_if_new: bool
) -> None:
    wrong = sorted(result.miscompiles, key=lambda each: each.code in (ROUNDING, UNREPEATABLE))
    culprit, details = suspect.culprit, list(suspect.details)
    casts = suspect.is_torchs and wrong[0].code in (VALUES, BIAS, STRETCH)
    details[:0] = filter(None, [cause_in_casts(cell, result)] if casts else [])
    known = _look_up(cell, result, culprit or suspect.stage, wrong) if suspect.is_torchs else []
    reproducer = Reproducer("", "")
    if folder and not (only_if_new and cell.consensus.any(known)):
        if suspect.stage == CODEGEN and cell.runner.can_skip_passes:
            lowering = cell.once(CODEGEN, Locator(cell, result).wrong_lowering)
            if lowering and lowering in result.log:
                culprit, shown = lowering, display_op_name(lowering)
                details.insert(1, f"torch's bisector points at the lowering of {shown}.")
        (stem,) = file_stems([f"{cell.name}-{cell.label}"])
        cause = suspect.stage, suspect.culprit, wrong[0].kind == "crash"
        reproducer = cell.once(cause, lambda: reproduce(cell, wrong[0], folder() / f"{stem}.py"))
        details.append(reproducer.remark)
    names = tuple(each.name for each in known)
    blame = Blame(suspect.stage, culprit, names, reproducer.path, module_of(wrong))
    headline = f"It first goes wrong in {suspect.place}" if suspect.place else "No stage is blamed"
    text = paragraph(headline, details)
    _append(result, wrong, [text, *known], blame)


def _look_up(cell: Cell, result: CellResult, stage: str, findings: list[Finding]) -> list[Entry]:
    # Any runner has the bugs of the parts that it uses.
    uses_inductor = cell.runner.generates_code or "post_grad" in result.logged_stages
    mode = cell.mode.spelled_out()._replace(runner=(INDUCTOR if uses_inductor else AOT_EAGER).name)
    modes = [
        cell.mode,
        mode,
        *([mode._replace(shapes="dynamic")] if cell.runner.is_automatic else []),
    ]
    call = findings[0].call if findings[0].code != DIED else 0
    return look_up(
        modes, stage, findings, result.log, functools.cache(lambda: Trace.of(cell, call))
    )


def _append(
    result: CellResult, findings: list[Finding], texts: Sequence[object], blame: Blame | None
) -> None:
    """Puts the texts after the last of the failures that they explain, and the blame on all."""
    kinds = {each.kind for each in findings}
    explained = [index for index, each in enumerate(result.failures) if each.kind in kinds]
    for index in explained:
        result.failures[index] = replace(result.failures[index], blame=blame)
    result.failures[explained[-1]] = result.failures[explained[-1]].followed_by(*texts)

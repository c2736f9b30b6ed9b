"""A failure's small program: blame runs on it, and it is written out for others to run."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness._torch.isolation import isolated
from harness._torch.triton.interpreter import interpreting_triton
from harness.checks.verdict import CellResult
from harness.diagnose.blame import Locator, RerunVerdict
from harness.diagnose.catalogue import Entry
from harness.diagnose.reproducer.confirming import run_script
from harness.diagnose.reproducer.minimal_script import MinimalScript
from harness.diagnose.reproducer.python_syntax import UnportableError
from harness.diagnose.shrinking.program import Program
from harness.diagnose.shrinking.shrinker import Failing, Shrinker, Shrunk, is_same_failure
from harness.diagnose.upstream_report import report_text
from harness.engine.cell import Cell
from harness.engine.survey import survey
from harness.execute.choosing import safest_executor
from harness.model.errors import DeclarationError, display_path
from harness.model.findings import Finding, paragraph
from harness.model.report import count
from harness.runners.runner import Suspect
from harness.system.files import write_atomically

SECONDS_VARIABLE = "TORCH_OP_HARNESS_SHRINK_SECONDS"
_SECONDS = 120
_LARGE = 100  # Statements of a graph. Up to here, blame costs less than shrinking.
_STATEMENT = re.compile(r"^ +\w+(: .*)? = \S*[ (]", re.MULTILINE)
_SHOWN, _WIDTH = 24, 120


def seconds_to_shrink() -> int:
    text = os.environ.get(SECONDS_VARIABLE) or str(_SECONDS)
    if not text.isdecimal():
        raise DeclarationError(f"{SECONDS_VARIABLE} takes a whole number of seconds; got {text!r}.")
    return int(text)


def can_shrink(cell: Cell) -> bool:
    return bool(seconds_to_shrink()) and not cell.consensus.is_shared and safest_executor().isolates


def is_large(graphs: Sequence[str]) -> bool:
    return sum(len(_STATEMENT.findall(each)) for each in graphs) > _LARGE


@dataclass(frozen=True)
class Small:
    """A small program that stands for a failure, or the reason why there is none."""

    failing: Failing | None = None
    suspect: Suspect | None = None
    shrunk: Shrunk | None = None
    problem: str = ""  # It follows "since".


def small_form(
    cell: Cell,
    result: CellResult,
    finding: Finding,
    graphs: Sequence[Program] = (),
    known: Suspect | None = None,
) -> Small:
    """Shrinks the failure. Its stage must be the `known` one, or hold for the whole graph."""
    earlier: list[tuple[Finding, Small]] = cell.once(small_form, list)
    shrinker = Shrinker(cell, finding, seconds_to_shrink())
    for _, small in (each for each in earlier if is_same_failure(each[0], finding)):
        if not (small.failing and small.shrunk):
            if not known:  # Another mode has spent that time in vain.
                return small
        elif here := shrinker.in_this_mode(small.failing.program):
            _surveyed(here.program.cell)
            suspect = _locator(here).locate()
            if _cause(suspect) == _cause(known or small.suspect or suspect):
                return replace(small, failing=here, suspect=suspect)
    small = _blamed(cell, result, shrinker.shrink(graphs), known)
    earlier.append((finding, small))
    return small


def _locator(failing: Failing) -> Locator:
    return Locator(_surveyed(failing.program.cell.in_brief(failing.finding)), failing.result)


def _surveyed(cell: Cell) -> Cell:
    """Finds the cell's state here too. Its trials have done so in other processes."""
    with interpreting_triton(cell.spec.device), isolated():
        survey(cell)
    return cell


def _cause(suspect: Suspect) -> tuple[str, str]:
    return suspect.stage, suspect.culprit


def _blamed(cell: Cell, result: CellResult, shrunk: Shrunk, known: Suspect | None) -> Small:
    if not (failing := shrunk.small):
        why = f"in {seconds_to_shrink()} seconds " if shrunk.is_cut_short else ""
        return Small(problem=f"{why}no part of it was found that fails by itself in the same way")
    _surveyed(failing.program.cell)
    if known and (known is result.suspect or not known.is_located):
        return Small(failing, known, shrunk)
    locator = _locator(failing)
    suspect = locator.locate()
    if known:
        verdict = RerunVerdict.WRONG if _cause(known) == _cause(suspect) else RerunVerdict.OTHER
    else:
        verdict = Locator(cell, result).shares_cause(locator, suspect)
    if verdict is RerunVerdict.UNTESTED:
        remark = "This is the stage of a part of the graph. The whole could not be run again."
        suspect = replace(suspect, details=[remark, *suspect.details])
    elif verdict is not RerunVerdict.WRONG:
        return Small(problem="what was found goes wrong at another stage than the whole")
    return Small(failing, suspect, shrunk)


@dataclass(frozen=True)
class Minimal:
    path: str = ""  # Empty unless the script was seen to fail.
    remark: str = ""


def write_minimal(small: Small, stem: Path, known: Sequence[Entry]) -> Minimal:
    """Writes the script, and if that fails in a clean process, the case and the report."""
    if not (small.failing and small.shrunk and small.suspect):
        return Minimal("", f"No minimal script was written, since {small.problem}.")
    failing, program = small.failing, small.failing.program
    folder = stem.with_name(f"{stem.name}-minimal")
    path, case, report = (folder / each for each in ("minimal.py", "case.py", "report.md"))
    remarks = holds_data(program)
    if program.repeats > 1:
        remarks.append("The pass does this only to a graph that has its ops so many times.")
    try:
        script, text, printed, doubt = _confirmed(failing, path, remarks)
        if doubt:
            shutil.rmtree(folder)
            return Minimal("", f"No minimal script was kept, since in a clean process {doubt}.")
        place = small.suspect.place
        stage = f"It first goes wrong in {place}" if place else "No stage could be singled out"
        write_atomically(case, script.case_text(f"{stage}.").encode())
        write_atomically(report, report_text(failing, stage, text, printed, known).encode())
    except (UnportableError, OSError) as error:
        return Minimal("", f"No minimal script was written: {error}.")
    remarks = [*script.remarks, f"beside it: {case.name}, {report.name}"]
    if small.shrunk.is_cut_short:
        remarks.append(f"Shrinking stopped after {seconds_to_shrink()} s ({SECONDS_VARIABLE}).")
    source = f"{program.function_source()}\n{program.factory_source()}"
    return Minimal(str(path), shown_script(path, source, remarks))


def holds_data(program: Program) -> list[str]:
    number = program.private_values
    return [f"It needs {count(number, 'value')} of your data, which it holds."] if number else []


def shown_script(path: Path, source: str, remarks: Sequence[str]) -> str:
    lines = [x if len(x) <= _WIDTH else f"{x[: _WIDTH - 3]}..." for x in source.splitlines()]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"({len(lines) - _SHOWN} more lines)"]
    headline = f"minimal script (plain torch, seen to fail): {display_path(path)}"
    return paragraph(headline, [*(f"  {each}" for each in lines), *remarks])


def _confirmed(
    failing: Failing, path: Path, remarks: list[str]
) -> tuple[MinimalScript, str, str, str]:
    """Returns the script, its text, what it has printed, and why that is not the failure."""
    cell = failing.program.cell
    for holds_data in (False, True):
        own = ["It needs the values of tensors that your code keeps, and holds them."] * holds_data
        script = MinimalScript(cell, failing.finding, holds_data=holds_data)
        script.remarks = (*remarks, *own)
        with interpreting_triton(cell.spec.device) as triton:
            text = script.text()
        if triton.launches:
            raise UnportableError("plain torch needs a GPU for Triton")
        write_atomically(path, text.encode())
        run = run_script(path, failing.finding)
        if not (run.doubt and script.has_tensors):
            break
    return script, text, run.printed, run.doubt

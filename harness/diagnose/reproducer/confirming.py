"""Writes a reproducer, and runs it as its reader will, to see that it fails."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness._torch.triton.interpreter import interpreting_triton
from harness.compare.comparison import UNWAITED
from harness.diagnose.reproducer.python_syntax import UnportableError
from harness.diagnose.reproducer.script import COMPILED_HAS_RUN, EAGER_IS_FINE, Script
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.model.errors import display_path
from harness.model.findings import OUT_OF_STEP, Finding
from harness.system.files import write_atomically

_TIMEOUT = 600  # Seconds.
# What finds Python, libraries, compilers, devices and folders. A script sets the rest itself.
_OF_THE_MACHINE = re.compile(
    r"\w*PATH|HOME|USER\w*|LOGNAME|LANG|LC_\w+|TMPDIR|TE?MP|SYSTEMROOT|CC|CXX|LD_PRELOAD|PYTHONHOME"
    r"|VIRTUAL_ENV|CONDA_PREFIX|\w+_VISIBLE_DEVICES|(CUDA|ROCM|HF)_HOME|\w+_CACHE_(DIR|HOME)"
)


@dataclass(frozen=True)
class Reproducer:
    path: str  # Empty unless the script was seen to fail.
    remark: str


@dataclass(frozen=True)
class ScriptRun:
    doubt: str  # Why the script does not show the finding, if it does not.
    printed: str = ""
    is_eager_fine: bool = True


def reproduce(cell: Cell, finding: Finding, path: Path) -> Reproducer:
    if cell.consensus.is_shared:
        return _reproduce_together(cell, finding, path)
    problem = ""
    for inputs_as_values in (False, True):
        try:
            with interpreting_triton(cell.spec.device) as triton:
                text = Script(cell, finding, inputs_as_values).text()
            if triton.launches:
                raise UnportableError("plain torch needs a GPU for Triton")
            write_atomically(path, text.encode())
        except (UnportableError, OSError) as error:
            problem = problem or f"No reproducer was written: {error}."
            continue
        run = run_script(path, finding)
        if run.is_eager_fine or inputs_as_values:
            return _judged(path, run.doubt)
        problem = _judged(path, run.doubt).remark
    return Reproducer("", problem)


def _reproduce_together(cell: Cell, finding: Finding, path: Path) -> Reproducer:
    """Has every process make the runs that writing takes, and one of them try the script."""
    if finding.code in (OUT_OF_STEP, UNWAITED):
        return Reproducer("", "No reproducer was written: in plain torch this is a hang or a race.")
    text = problem = ""
    try:
        text = Script(cell, finding).text()  # From the factory, since their values differ.
    except (UnportableError, PlayError) as error:
        problem = str(error)

    def confirm() -> Reproducer:
        try:
            if problem:
                raise UnportableError(problem)
            write_atomically(path, text.encode())
        except (UnportableError, OSError) as error:
            return Reproducer("", f"No reproducer was written: {error}.")
        return _judged(path, run_script(path, finding).doubt)

    return cell.consensus.where_it_shows(finding, confirm)


def _judged(path: Path, doubt: str) -> Reproducer:
    shown = display_path(path)
    if doubt:
        return Reproducer("", f"A script was written to {shown}, but in a clean process {doubt}.")
    return Reproducer(str(path), f"reproducer (plain torch, seen to fail): {shown}")


def run_python(path: Path) -> subprocess.CompletedProcess[str] | None:
    """Runs the script in a clean process. Returns None if that takes too long."""
    try:
        return subprocess.run(
            [sys.executable, str(path.absolute())],
            cwd=path.parent,
            env={
                name: text for name, text in os.environ.items() if _OF_THE_MACHINE.fullmatch(name)
            },
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return None


def run_script(path: Path, finding: Finding) -> ScriptRun:
    if not (done := run_python(path)):
        return ScriptRun(f"it did not finish in {_TIMEOUT} seconds")
    last = done.stderr.strip().rpartition("\n")[2]
    if EAGER_IS_FINE not in done.stdout:
        return ScriptRun(f"its eager half fails ({last})", is_eager_fine=False)
    if done.returncode == 0:
        return ScriptRun("it passes: the failure needs something else that this process has done")
    if finding.kind == "crash":
        is_alike = finding.subject in done.stderr
    else:
        is_alike = COMPILED_HAS_RUN in done.stdout and "AssertionError" in done.stderr
    # A wrong write may also kill the process.
    doubt = "" if is_alike or done.returncode < 0 else f"it fails in another way ({last})"
    return ScriptRun(doubt, done.stdout + done.stderr)

"""Fuzzing as pytest tests: a short run of one target, and a worker's share of a timed run."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.fuzzing.board import Board
from harness.fuzzing.fuzz_target import FuzzTarget
from harness.fuzzing.program_trial import UntestableError
from harness.fuzzing.worker import Worker
from harness.model.findings import Finding
from harness.model.modes import FUZZ
from harness.model.outcome import Outcome, attempt
from harness.plugin.journal_session import journal_session
from harness.plugin.mode_selection import modes_of_run
from harness.plugin.stash import IS_LEFT_OUT
from harness.reporting.fuzz_summary import save_unexplained, summary
from harness.results.record import Record


def for_run(target: FuzzTarget, config: pytest.Config) -> FuzzTarget:
    device = config.getoption("--harness-device")
    return replace(target, device=device, modes_of_run=modes_of_run(config))


class _FuzzItem(pytest.Item):
    def run_worker(self, worker: Worker) -> None:

        def task() -> Outcome:
            try:
                worker.run()
            except UntestableError as error:
                headline = f"Fuzzing stopped, since nothing could be judged: {error}"
                return Outcome([Finding("crash", "untestable", headline, at_fault="setup")])
            return Outcome()

        for each in attempt(task).findings:
            worker.board.journal.add(Record.of_finding(self.nodeid, FUZZ, each))
            pytest.fail(str(each), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, pytest.fail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name


class ShortFuzz(_FuzzItem):
    def __init__(self, *, target: FuzzTarget, parent: pytest.Module, **options: Any) -> None:
        super().__init__(parent=parent, **options)
        self.target = for_run(
            replace(target, home=f"{parent.obj.__name__}.{self.name}"), self.config
        )
        self.stash[IS_LEFT_OUT] = not self.target.modes

    def runtest(self) -> None:
        config, target = self.config, self.target
        out = config.invocation_params.dir / config.getoption("--harness-fuzz-out")
        known = config.getoption("--harness-fuzz-known")
        session = journal_session(config)
        board = Board(session.journal, uuid.uuid4().hex)
        worker = Worker(board.name, [target], board, out, target.seed, known)
        worker.most_programs, worker.on_progress = target.programs, session.look
        self.run_worker(worker)
        lines = summary(board, out)
        save_unexplained(board, out, self.nodeid)
        if not (is_whole := session.journal.is_whole()):
            lines.append(session.journal.problems(FUZZ)[-1].failures[0].message)
        if board.has_failures() or not is_whole:
            pytest.fail("\n".join(lines), pytrace=False)
        self.add_report_section("call", "fuzzing", "\n".join(lines))


class TimedFuzz(_FuzzItem):
    def __init__(self, *, make_worker: Callable[[str], Worker], **options: Any) -> None:
        super().__init__(**options)
        self._make_worker = make_worker

    def runtest(self) -> None:
        worker = self._make_worker(self.name)
        self.run_worker(worker)
        if worker.board.has_failures():
            pytest.fail("Fuzzing found failures. They are listed below.", pytrace=False)

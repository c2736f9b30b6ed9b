"""`--harness-fuzz`: fuzzes on each worker in place of the tests, and reports what is found."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import secrets
import tempfile
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from harness.fuzzing.board import Board
from harness.model.findings import DIED, Failure, Finding
from harness.model.modes import FUZZ
from harness.plugin.journal_session import WayIn
from harness.reporting.fuzz_summary import progress, save_unexplained, summary
from harness.results.fuzz_record import FuzzRecord, Symptom
from harness.results.record import Record
from harness.system.files import write_atomically

if TYPE_CHECKING:
    from harness.fuzzing.fuzz_target import FuzzTarget
    from harness.fuzzing.worker import Worker

_PREFIX = "fuzz::"
_PROGRESS_EVERY = 15  # Seconds.


class FuzzSession(WayIn):
    title = "fuzzing"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._seconds = config.getoption("--harness-fuzz")
        if not 0 < self._seconds < math.inf:
            raise pytest.UsageError(f"--harness-fuzz takes seconds above 0; got {self._seconds}.")
        self._out = config.invocation_params.dir / config.getoption("--harness-fuzz-out")
        self._workerinput = getattr(config, "workerinput", None)
        self._shared = self._workerinput["harness_fuzz"] if self._workerinput else self._begin()
        self._board = Board(self.journal, start=self._shared["start"])
        if self._workerinput and self.session.is_own:
            raise pytest.UsageError("--harness-fuzz needs its workers on the same machine.")
        self._shown, self._is_whole = 0.0, True

    def _begin(self) -> dict[str, Any]:
        try:
            self._out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._out).close()
        except OSError as error:
            raise pytest.UsageError(f"Findings cannot be written to {self._out}: {error}") from None
        if getattr(self.config.option, "maxworkerrestart", "") is None:
            self.config.option.maxworkerrestart = "1000"
        seed = self.config.getoption("--harness-fuzz-seed")
        return {
            "seed": secrets.randbelow(10**9) if seed is None else seed,
            "start": time.time(),
        }

    def pytest_report_header(self) -> str:
        return f"fuzzing for {self._seconds:g} s with --harness-fuzz-seed={self._shared['seed']}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["harness_fuzz"] = self._shared

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        from harness.fuzzing.fuzz_target import fuzz
        from harness.plugin.fuzz_items import ShortFuzz, TimedFuzz, for_run

        targets = [item.target for item in items if isinstance(item, ShortFuzz)]
        targets = targets or [for_run(fuzz(gradients=each), self.config) for each in (False, True)]
        if not targets[0].modes:
            raise pytest.UsageError("--harness-modes leaves no mode to fuzz.")
        names = [
            f"worker{index}"
            for index in range(self._workerinput["workercount"] if self._workerinput else 1)
        ]
        make = functools.partial(self._make_worker, targets=targets)
        items[:] = [
            TimedFuzz.from_parent(session, name=n, nodeid=_PREFIX + n, make_worker=make)
            for n in names
        ]

    def _make_worker(self, name: str, targets: list[FuzzTarget]) -> Worker:
        import hypothesis

        from harness.fuzzing.worker import Worker

        seed, known = self._shared["seed"], self.config.getoption("--harness-fuzz-known")
        worker = Worker(name, targets, self._board, self._out, seed, known, self._seconds)
        # As in Hypothesis, a run with a given seed neither reads nor writes the database.
        if self.config.getoption("--harness-fuzz-seed") is None:
            worker.database = hypothesis.settings().database
        worker.on_progress = self.session.look
        return worker

    def show_progress(self) -> None:
        if self._board.elapsed() - self._shown >= _PROGRESS_EVERY:
            self._shown = self._board.elapsed()
            self.session.write([progress(self._board)])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        report.sections.clear()  # What torch printed about thousands of programs.
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, sched: Any) -> None:
        running = self._board.running(crashitem.removeprefix(_PREFIX))
        if running.exists():
            text, statements = json.loads(running.read_bytes())
            running.unlink()
            name = f"worker_died_{hashlib.sha256(text.encode()).hexdigest()[:4]}"
            write_atomically(self._out / name / "case.py", text.encode())
            died = Finding("crash", DIED, "The worker died while it ran this program")
            found = FuzzRecord(
                name,
                FUZZ,
                [Failure.of([died], FUZZ)],
                reason="It is not shrunk, and has no reproducer.",
                run=self._board.name,
                folder=str(self._out / name),
                symptom=Symptom("the worker died"),
                statements=statements,
                seconds=self._board.elapsed(),
            )
            self._board.publish(found)
        if self._board.elapsed() < self._seconds:
            sched.mark_test_pending(crashitem)

    @property
    def _is_controller_of_a_run(self) -> bool:
        return not self._workerinput and not self.config.option.collectonly

    def judge(self) -> bool:
        save_unexplained(self._board, self._out, "fuzzing")
        self._is_whole = self.journal.is_whole()
        has_run = self._board.tally()["ran"] and not self.journal.problems(FUZZ)
        return not has_run or self._board.has_failures()

    def records(self) -> list[Record]:
        return [] if self._is_whole else self.journal.problems(FUZZ)[-1:]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._is_controller_of_a_run:
            return
        terminalreporter.section("fuzzing")
        for line in summary(self._board, self._out):
            terminalreporter.line(line)
        for each in self.records():
            terminalreporter.line(each.failures[0].message)
        if not self._board.tally()["ran"]:
            terminalreporter.line("No program ran. Starting the compiler takes about 15 seconds.")
        seed = self._shared["seed"]
        terminalreporter.line(f"The same programs again: --harness-fuzz-seed={seed}")

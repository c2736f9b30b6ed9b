"""Brings the results of audits, watches and fuzzing home, through the run's one journal."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pytest

from harness.model.modes import FUZZ
from harness.results.audit_record import AuditRecord, merged_audits
from harness.results.fuzz_record import FuzzRecord
from harness.results.journal import Journal
from harness.results.record import Record

_NAME, _SHARED, _SENT = "torch-op-harness-journal", "harness_journal", "harness_journal_text"
_LOOK_EVERY = 1  # Seconds.


class WayIn:
    """A plugin whose results come through the journal."""

    title = ""  # As in "the audit fails the run".

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.session = config, journal_session(config)
        self.journal = self.session.journal
        self.session.ways_in.append(self)

    def end(self) -> None:
        """Adds this process's last results."""

    def show_progress(self) -> None:
        """Runs now and then, in the process that has the terminal."""

    def judge(self) -> bool:
        """Reads the whole journal, and returns whether the run fails for it."""
        raise NotImplementedError

    def records(self) -> list[Record]:
        """Returns what the reports get, once it has judged."""
        return []


def journal_session(config: pytest.Config) -> JournalSession:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(JournalSession(config), _NAME)
    return cast(JournalSession, config.pluginmanager.get_plugin(_NAME))


class JournalSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._is_worker = config, hasattr(config, "workerinput")
        shared = getattr(config, "workerinput", {}).get(_SHARED, "")
        # A worker on another machine has no such folder, and sends its journal at its end.
        self.is_own = not (shared and Path(shared).is_dir())
        if self.is_own:
            shared = tempfile.mkdtemp(prefix="harness-run-")
            config.add_cleanup(lambda: shutil.rmtree(shared, ignore_errors=True))
        self.journal = (Journal.create if self.is_own else Journal)(Path(shared))
        if not self.is_own:
            self.journal.note(_SHARED, vars(config)["workerinput"]["workerid"], None)
        self.ways_in: list[WayIn] = []
        self.on_findings: Callable[[], object] = lambda: None
        self._printed: set[Hashable] = set()
        self._process = os.getpid()

    def records(self) -> list[Record]:
        """Returns the records of the run that are no cell's."""
        found = [*merged_audits(self.journal), *self.journal.records(FuzzRecord)]
        found += [each for each in self.journal.records(Record) if each.mode == FUZZ]
        return [*found, *(record for each in self.ways_in for record in each.records())]

    def look(self) -> None:
        """Prints and saves the findings that are new, so that a run which is killed keeps them."""
        if self._is_worker or os.getpid() != self._process:
            return
        lines = []
        for record in (*self.journal.records(AuditRecord), *self.journal.records(FuzzRecord)):
            for failure in (*record.failures, *record.torch_faults):
                if (
                    key := (record.case, replace(failure, label="", blame=None).identity)
                ) in self._printed:
                    continue
                self._printed.add(key)
                if failure in record.failures:
                    lines += [f"{record.mode}: found in {record.case}:", str(failure)]
                else:
                    lines.append(f"{record.mode}: torch miscompiles {failure.use}, for any op.")
        if lines:
            self.on_findings()
            self.write(lines)
        for each in self.ways_in:
            each.show_progress()

    def write(self, lines: Iterable[str]) -> None:
        plugins = self._config.pluginmanager
        terminal, capture = map(plugins.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal:
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                start = [""] if self._config.get_terminal_writer().width_of_current_line else []
                terminal.write("\n".join([*start, *lines, ""]), flush=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SHARED] = str(self.journal.folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).pop(_SENT, None):
            self.journal.add_lines(sent["text"])
            if not sent["is_whole"]:
                self.journal.mark_loss()
        elif not (hasattr(node, "workeroutput") or node.gateway.id in self.journal.notes(_SHARED)):
            self.journal.mark_loss()  # It has died with a journal of its own.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        # Only xdist's controller has a thread for it, since a process that runs trials forks.
        if not self._config.pluginmanager.has_plugin("dsession"):
            return (yield)
        over = threading.Event()

        def keep_looking() -> None:
            while not over.wait(_LOOK_EVERY):
                self.look()

        (thread := threading.Thread(target=keep_looking, daemon=True)).start()
        try:
            return (yield)
        finally:
            over.set()
            thread.join()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        config, failing = self._config, []
        for each in self.ways_in:
            each.end()
        if self._is_worker and self.is_own:
            sent = {"text": self.journal.text(), "is_whole": self.journal.is_whole()}
            vars(config)["workeroutput"][_SENT] = sent
        elif not (self._is_worker or config.option.collectonly):
            failing = [each.title for each in self.ways_in if each.judge()]
        if failing and not exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        yield
        # pytest's own last line counts only the tests.
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        for title in failing if terminal and not exitstatus else ():
            cast(Any, terminal).line(f"The tests passed, but {title} fails the run.", red=True)

"""`--harness-watch`: checks the compiled calls that a project's own tests make."""

import argparse
import shutil
from collections.abc import Generator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import pytest
import wrapt

from harness.goldens.updating import record_goldens
from harness.goldens.watch_goldens import golden_file
from harness.model.watch_options import WatchOptions, number_or_all
from harness.plugin.baseline_option import baseline_file, read_baseline
from harness.plugin.journal_session import WayIn
from harness.plugin.stash import RECORD, WATCHED
from harness.plugin.update_goldens import is_update, runs_whole
from harness.reporting.watch_lines import sections
from harness.reporting.watched_run import WatchedRun, variables_for_children
from harness.results.record import Record
from harness.system.files import unused_folder
from harness.watching.start import Watch


class WatchSession(WayIn):
    title = "the watch"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._cleanup = ExitStack()
        config.add_cleanup(self._cleanup.close)
        self._passed: list[str] = []
        self._has_failures = False
        self._options = _options(config, str(self.journal.folder))
        self._run = WatchedRun(
            config.getoption("--harness-unchecked") == "fail",
            required=config.getoption("--harness-watch-require"),
            baseline=read_baseline(config),
        )
        patch = self._cleanup.enter_context(pytest.MonkeyPatch.context())
        for name, text in variables_for_children(self._options).items():
            patch.setenv(name, text)
        self._watch = Watch(self._options, records_process=False)
        self._cleanup.callback(self._watch.end)
        wrapt.register_post_import_hook(self._watch.begin, "torch._dynamo")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        has_golden = self._options.goldens and RECORD not in item.stash
        with self._watch.watcher.recording(item.nodeid) if has_golden else nullcontext():
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self._passed.append(report.nodeid)
        self._has_failures |= report.failed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        self._run.ending = "pytest stopped before its last test"
        result = yield
        self._run.ending = ""
        return result

    def end(self) -> None:
        self._watch.end()

    def judge(self) -> bool:
        self._run.read(self.journal)
        if self._options.goldens:
            self._judge_goldens()
        if self._options.accepts_all:
            is_whole = runs_whole(self.config, self.config.rootpath) and not self._has_failures
            self._run.update_baseline(Path(self._options.baseline), is_whole)
        self.config.stash[WATCHED] = self._run
        return self._run.failed

    def records(self) -> list[Record]:
        return self._run.cells()

    def _judge_goldens(self) -> None:
        """Judges the goldens of the tests that passed. Any other has not compiled all."""
        alike: dict[str, list[str]] = {}
        for test in self._passed:
            alike.setdefault(test.casefold(), []).append(test)
        updates = []
        for test in sorted(set(self._passed)):
            file = golden_file(self.config.rootpath, test, alike[test.casefold()])
            updates.append(self._run.judge_golden(test, [test], file, is_update(self.config)))
        self._run.accept(record_goldens(list(filter(None, updates))))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if WATCHED in self.config.stash:
            width, whole = shutil.get_terminal_size().columns, self.config.option.verbose > 0
            for title, lines in sections(self._run, width, whole):
                terminalreporter.section(title)
                terminalreporter.line("\n".join(lines))


def _options(config: pytest.Config, folder: str) -> WatchOptions:
    chosen: dict[str, Any] = {}
    for name in ("calls", "layouts", "memory"):
        if (text := config.getoption(f"--harness-watch-{name}")) is not None:
            try:
                chosen[name] = text if name == "memory" else number_or_all(text)
            except argparse.ArgumentTypeError as error:
                raise pytest.UsageError(f"--harness-watch-{name}: {error}.") from None
    return WatchOptions(
        folder,
        str(
            config.invocation_params.dir / (config.getoption("--harness-repro") or unused_folder())
        ),
        has_intervals="calls" not in chosen,
        blame=not config.getoption("--harness-no-blame"),
        goldens=config.getoption("--harness-watch-goldens"),
        baseline=str(baseline_file(config) or ""),
        accepts_all=config.getoption("--harness-update-baseline"),
        **chosen,
    )

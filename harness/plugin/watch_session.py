"""`--harness-watch`: checks the compiled calls that a project's own tests make."""

import argparse
import shutil
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import pytest
import wrapt

from harness.goldens.updating import record_goldens
from harness.goldens.watch_goldens import golden_file
from harness.model.watch_options import WatchOptions, number_or_all
from harness.plugin.stash import RECORD, WATCHED
from harness.plugin.update_goldens import is_update
from harness.reporting.watch_lines import sections
from harness.reporting.watched_run import WatchedRun, variables_for_children
from harness.system.files import unused_folder
from harness.system.journal import read_journals
from harness.watching.start import Watch


class WatchSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._cleanup = config, ExitStack()
        config.add_cleanup(self._cleanup.close)
        self._run = WatchedRun(config.getoption("--harness-unchecked") == "fail")
        self._passed: list[str] = []
        folder = getattr(config, "workerinput", {}).get("harness_journals", "")
        # A worker on another machine has no such folder, and sends its journals at its end.
        self._owns_folder = not (folder and Path(folder).is_dir())
        if self._owns_folder:
            folder = tempfile.mkdtemp(prefix="harness-watch-")
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        self._options = _options(config, folder)
        patch = self._cleanup.enter_context(pytest.MonkeyPatch.context())
        for name, text in variables_for_children(self._options).items():
            patch.setenv(name, text)
        self._watch = Watch(self._options, records_process=False)
        self._cleanup.callback(self._watch.end)
        wrapt.register_post_import_hook(self._watch.begin, "torch._dynamo")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["harness_journals"] = self._options.folder

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._run.add(getattr(node, "workeroutput", {}).get("harness_watch", ()))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        has_golden = self._options.goldens and RECORD not in item.stash
        with self._watch.watcher.recording(item.nodeid) if has_golden else nullcontext():
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self._passed.append(report.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        config, entries = self._config, read_journals(Path(self._options.folder))
        self._watch.end()
        if hasattr(config, "workerinput"):
            vars(config)["workeroutput"]["harness_watch"] = [*entries] if self._owns_folder else []
        elif not config.option.collectonly:
            self._run.add(entries)
            if self._options.goldens:
                self._judge_goldens()
            config.stash[WATCHED] = self._run
            if self._run.failed and not exitstatus:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        yield
        # pytest's own last line counts only the tests.
        if (
            session.exitstatus
            and not exitstatus
            and (terminal := config.pluginmanager.get_plugin("terminalreporter"))
        ):
            terminal.line("The tests passed, but the watch fails the run.", red=True)

    def _judge_goldens(self) -> None:
        """A test that has failed, or was skipped, has not compiled all."""
        alike: dict[str, list[str]] = {}
        for test in self._passed:
            alike.setdefault(test.casefold(), []).append(test)
        updates = []
        for test in sorted(set(self._passed)):
            file = golden_file(self._config.rootpath, test, alike[test.casefold()])
            updates.append(self._run.judge_golden(test, [test], file, is_update(self._config)))
        self._run.accept(record_goldens(list(filter(None, updates))))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if WATCHED in self._config.stash:
            width, whole = shutil.get_terminal_size().columns, self._config.option.verbose > 0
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
        blame=not config.getoption("--harness-no-blame"),
        goldens=config.getoption("--harness-watch-goldens"),
        **chosen,
    )

"""The hooks of a run that has cases. On xdist's controller, none of this imports torch."""

import shutil
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.goldens.inventory import Inventory
from harness.goldens.updating import GoldenNews, settle_goldens
from harness.model.report import REPLAYED, VARIANTS_HEADING, count
from harness.plugin.faults import Faults
from harness.plugin.journal_session import journal_session
from harness.plugin.outcomes import add_report
from harness.plugin.raw_logs import save_log
from harness.plugin.report_paths import report_paths
from harness.plugin.stash import RECORD, WATCHED
from harness.plugin.update_goldens import is_update, runs_whole
from harness.plugin.workers import replace_workers
from harness.reporting.causes import group_cells
from harness.reporting.data import report_data
from harness.reporting.grid import grid
from harness.reporting.group_lines import group_lines
from harness.reporting.groups import Group
from harness.reporting.report_files import write_reports
from harness.reporting.terminal import each_failure_once, not_checked, torch_faults, what_ran
from harness.results.record import Record
from harness.system.heap import stop_collecting
from torch_op_harness_plugin.discovery import root_of


class HarnessSession:
    def __init__(self, config: pytest.Config, imported: set[Path]) -> None:
        self.inventory = Inventory()
        self._config = config
        self._imported = imported  # It goes on growing, as collection looks into modules.
        self._is_worker = hasattr(config, "workerinput")
        self._cells: dict[str, Record] = {}
        self._news = GoldenNews()
        self._groups: list[Group] = []
        self._reports: list[str] = []
        self._listed_failures: list[Any] = []
        config.pluginmanager.register(self, "torch-op-harness-session")
        replace_workers(config)
        config.pluginmanager.register(Faults(config, self._cells.__contains__))

    def pytest_deselected(self) -> None:
        self.inventory.deselected = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        record = item.stash.get(RECORD, None)
        if record and call.when != "teardown":
            # Set-up's report names the cell, in case the worker dies before it sends another.
            vars(report)["harness_cell"] = record.to_wire(root_of(self._config))
            item.stash[RECORD] = Record(record.case, record.mode)
            if record.failures and (crash := getattr(report.longrepr, "reprcrash", None)):
                # On CI, pytest's short summary would print the whole message for each mode.
                crash.message = str(record.failures[0]).partition("\n")[0]
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        is_replay = getattr(report, "harness_cell", {}).get("triton") == REPLAYED
        return ("passed", "r", "REPLAYED") if report.passed and is_replay else None

    def add_report(self, report: pytest.TestReport) -> None:
        if self._is_worker:
            return
        if data := getattr(report, "harness_cell", None):
            record = Record.from_wire(data, self._config.rootpath)
            self._cells[report.nodeid] = replace(record, nodeid=report.nodeid)
        if cell := self._cells.get(report.nodeid):
            add_report(cell, report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        for path in self._imported:
            self.inventory.modules.setdefault(path, [])
        if self._is_worker:
            inventory = self.inventory.to_wire(root_of(self._config))
            vars(self._config)["workeroutput"]["harness_inventory"] = inventory
            stop_collecting()
            return
        records = list(self._cells.values())
        passed = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        self._settle_goldens(records, may_remove=passed and is_update(self._config))
        self._save_logs([record for record in records if record.log])
        self._groups = group_cells(self._cells.values())
        if self._news.is_interrupted:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        elif self._news.errors and passed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._reports, errors = self.write_reports(session.exitstatus)
        if errors:
            self._news.errors += errors
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _settle_goldens(self, records: list[Record], may_remove: bool) -> None:
        self.inventory.projects.add(self._config.rootpath)
        updates = [record.update for record in records if record.update]
        self._news = settle_goldens(
            self.inventory,
            updates,
            lambda project: may_remove and runs_whole(self._config, project),
        )
        if old := {record.old_golden for record in records} - {""}:
            self._news.lines.append(
                f"Format 1 is still in {count(len(old), 'golden')}; "
                "a full `pytest --update-goldens` moves on to format 2."
            )
        for record in records:
            if update := record.update:
                record.changes = self._news.accepted.get((update.slot, update.mode), [])

    def write_reports(
        self, status: int = pytest.ExitCode.INTERRUPTED
    ) -> tuple[list[str], list[str]]:
        """Writes all that is known so far. Until the run ends, it counts as interrupted."""
        if not (paths := report_paths(self._config)):
            return [], []
        records = [*list(self._cells.values()), *journal_session(self._config).records()]
        data = report_data(records, is_update(self._config), status)
        if watched := self._config.stash.get(WATCHED, None):
            data["watch"] = watched.summary()
        return write_reports(paths, data)

    def _save_logs(self, records: list[Record]) -> None:
        if not records:
            return
        name = self._config.getoption("--harness-logs")
        try:
            for record in records:
                save_log(self._config.invocation_params.dir / name, record)
        except OSError as error:
            self._news.errors.append(f"Cannot save the raw logs under {name}: {error}.")
        else:
            self._news.lines.append(f"saved the raw logs under {name}")

    # pytest prints its FAILURES section before the other summary hooks and its short summary after
    # them. This one is around both, and the next is between them.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_summary_around(self, terminalreporter: Any) -> Generator[None]:
        stats = terminalreporter.stats
        failed = stats.get("failed")
        if failed:
            stats["failed"] = each_failure_once(failed, self._cells, self._groups)
            self._listed_failures = self._without_repeats_of_no_compiler(failed)
        try:
            yield
        finally:
            if failed:
                stats["failed"] = failed
        if self._news.lines or self._news.errors:
            terminalreporter.section("goldens")
            for line in self._news.lines:
                terminalreporter.line(line)
            for line in self._news.errors:
                terminalreporter.line(line, red=True)
        is_verbose = self._config.option.verbose > 0
        sections = {
            "not checked": list(not_checked(self._cells, is_verbose)),
            VARIANTS_HEADING: list(torch_faults(self._cells, is_verbose)),
            "failing cases by mode": grid(self._cells),
        }
        for title, lines in sections.items():
            if lines:
                terminalreporter.section(title)
            for line in lines:
                terminalreporter.line(line)
        if self._groups:
            self._print_groups(terminalreporter)
        for line in filter(None, [" ".join(what_ran(self._cells)), *self._reports]):
            terminalreporter.line(line)

    def _print_groups(self, terminalreporter: Any) -> None:
        terminalreporter.section("changes by cause")
        width, is_verbose = shutil.get_terminal_size().columns, self._config.option.verbose > 0
        for line, style in group_lines(self._groups, width, whole=is_verbose):
            terminalreporter.line(line, **{style: True} if style else {})
        if changed := sum(len(cell.changes) for cell in self._cells.values()):
            advice = "changed. See each with --harness-report=r.html; accept with --update-goldens"
            ending = "changed, and accepted" if is_update(self._config) else advice
            terminalreporter.line(f"{count(changed, 'graph')} {ending}.")

    @pytest.hookimpl(tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._listed_failures:
            terminalreporter.stats["failed"] = self._listed_failures

    def _without_repeats_of_no_compiler(self, failed: list[Any]) -> list[Any]:
        lacking = [nodeid for nodeid, cell in self._cells.items() if cell.lacks_compiler]
        repeats = set(lacking[1:])
        return [report for report in failed if report.nodeid not in repeats]

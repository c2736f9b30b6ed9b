"""`--harness-audit`: records calls during the tests, audits them after, and prints a table."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.model.errors import DeclarationError, display_path
from harness.model.findings import Finding
from harness.model.modes import AUDIT
from harness.model.report import count
from harness.plugin.baseline_option import baseline_file, read_baseline
from harness.plugin.journal_session import WayIn
from harness.plugin.mode_selection import audits_only_in_eager
from harness.plugin.update_goldens import runs_whole
from harness.reporting.audit_table import audit_sections
from harness.results.audit_record import PLANNED, UNFINISHED, AuditRecord, merged_audits
from harness.results.baseline import COMPILED, Baseline, BaselineError, of_audit
from harness.results.record import Record

if TYPE_CHECKING:
    from harness.auditing.pooled_calls import CallPool


class AuditSession(WayIn):
    title = "the audit"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        named = ",".join(config.getoption("--harness-audit")).split(",")
        self._namespaces = [name.strip().removesuffix("::") for name in named]
        self._pool: CallPool | None = None
        self._baseline, self._baseline_lines = read_baseline(config), list[str]()
        self._updates_baseline: bool = config.getoption("--harness-update-baseline")
        self._announced: set[str] = set()
        self._is_whole = False  # Whether the tests and the audits have run to their end.
        self._has_failures = False
        self._problems: list[Record] = []
        calls = str(config.getini("harness_audit_calls"))
        if not calls.isdecimal():
            raise pytest.UsageError(f"harness_audit_calls takes a whole number; got {calls!r}.")
        self._most_audited = int(calls)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and not hasattr(node, "workeroutput"):
            self.journal.add(
                _problem("A worker died, and the calls that it held were not audited.")
            )

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._pool:
            self._pool.recorder.test = nodeid

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failures |= report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        """Joins the pool before xdist hands out any test, so that no worker can miss this one."""
        if not self.config.option.collectonly:
            from harness.auditing.pooled_calls import CallPool
            from harness.auditing.recorded_calls import Recorder

            has_peers = (
                not self.session.is_own and vars(self.config)["workerinput"]["workercount"] > 1
            )
            self._pool = CallPool(
                Recorder(self._namespaces, self._most_audited), self.journal, has_peers
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            with self._pool.recorder.recording() if self._pool else nullcontext():
                outcome = yield
            if self._pool:
                self._audit(self._pool)
        finally:
            if self._pool:
                self._pool.leave()
        self._is_whole = True
        return outcome

    def _audit(self, pool: CallPool) -> None:
        from harness.auditing.library_audit import LibraryAudit

        config = self.config
        try:
            LibraryAudit(
                pool,
                config.hook.pytest_harness_references(),
                config.getini("harness_audit_unsupported"),
                config.getoption("--harness-audit-strict"),
                not config.getoption("--harness-no-blame"),
                config.getoption("--harness-unchecked"),
                not audits_only_in_eager(config),
                None if self._updates_baseline else self._baseline.entries,
                self.session.look,
            ).run()
        except DeclarationError as error:
            self.journal.add(_problem(str(error)))

    def show_progress(self) -> None:
        planned = self.journal.notes(PLANNED)
        for each in merged_audits(self.journal) if len(self._announced) < len(planned) else ():
            if each.case not in self._announced and 0 < planned.get(each.case, 0) <= each.finished:
                self._announced.add(each.case)
                place = f"({len(self._announced)}/{len(planned)})"
                self.session.write(
                    [f"audited {each.case} {place}: {each.verdict}, {each.seconds:.1f} s"]
                )

    def judge(self) -> bool:
        self.show_progress()
        ops = merged_audits(self.journal)
        self._problems = self.journal.problems(AUDIT) or list(map(_problem, self._gaps(ops)))
        if file := baseline_file(self.config):
            self._judge_baseline(file, ops)
        return bool(self._problems) or any(each.failed for each in ops)

    def _judge_baseline(self, file: Path, ops: Sequence[AuditRecord]) -> None:
        accepted = sorted({entry for each in ops for entry in each.accepted})
        audited = tuple(of_audit(each.case) for each in ops if each.audited)
        # With a part of the tests, an op may get other calls, which show other faults.
        is_whole = runs_whole(self.config, self.config.rootpath) and not self._has_failures

        def was_tried(entry: str) -> bool:
            return entry.startswith(audited) and not (
                COMPILED in entry and audits_only_in_eager(self.config)
            )

        lines = self._baseline_lines
        if accepted:
            lines.append(f"The baseline accepts {count(len(accepted), 'finding')}.")
            lines += [f"  {each}" for each in accepted if self.config.get_verbosity() > 0]
        if not self._updates_baseline:
            gone = [x for x in self._baseline.entries if was_tried(x) and x not in accepted]
            lines += ["These entries of the baseline no longer show in this run:"] if gone else []
            lines += [f"  {each}" for each in gone]
        elif self._problems or not self._is_whole:
            self._problems.append(
                _problem(f"{display_path(file)} was not written: this run is incomplete.")
            )
        else:
            try:
                Baseline.update(file, accepted, lambda entry: not (is_whole and was_tried(entry)))
                lines.append(f"{display_path(file)} was written.")
            except (OSError, BaselineError) as error:
                self._problems.append(
                    _problem(f"{display_path(file)} could not be written: {error}")
                )

    def _gaps(self, ops: Sequence[AuditRecord]) -> Iterator[str]:
        for name in self._namespaces:
            own = [each for each in ops if each.case.startswith((f"{name}::", f"{name}."))]
            if not own:
                yield f"Nothing was audited in {name!r}: the tests loaded no such op."
            elif not any(each.was_tested and not each.too_small for each in own):
                yield f"Nothing was audited in {name!r}: no test made a usable call."
        if unfinished := [each.case for each in ops if each.reason == UNFINISHED]:
            yield f"The audit of {count(len(unfinished), 'op')} did not end: {unfinished[0]}."

    def records(self) -> list[Record]:
        return self._problems

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.config.option.collectonly:
            return
        ops, is_verbose = merged_audits(self.journal), self.config.get_verbosity() > 0
        for title, text in audit_sections(ops, self._problems, is_verbose, self._baseline_lines):
            terminalreporter.section(title)
            terminalreporter.line(text)


def _problem(text: str) -> Record:
    found = Finding("crash", "not_audited", text, at_fault="setup", observed=text)
    return Record.of_finding("the audit", AUDIT, found)

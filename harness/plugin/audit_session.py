"""`--harness-audit`: records calls during the tests, audits them after, and prints a table."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from harness.model.errors import DeclarationError
from harness.model.findings import Finding
from harness.model.modes import AUDIT
from harness.plugin.journal_session import WayIn
from harness.reporting.audit_table import audit_sections
from harness.results.audit_record import AuditRecord, merged_audits
from harness.results.record import Record

if TYPE_CHECKING:
    from harness.auditing.recorded_calls import Recorder


class AuditSession(WayIn):
    title = "the audit"

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        named = ",".join(config.getoption("--harness-audit")).split(",")
        self._namespaces = [name.strip().removesuffix("::") for name in named]
        self._recorder: Recorder | None = None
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
        if self._recorder:
            self._recorder.test = nodeid

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        config = self.config
        if config.pluginmanager.has_plugin("dsession") or config.option.collectonly:
            return (yield)
        from harness.auditing.recorded_calls import Recorder

        self._recorder = Recorder(self._namespaces, self._most_audited, self.journal)
        with self._recorder.recording():
            outcome = yield
        audits = self._recorder.audits(
            config.getini("harness_audit_unsupported"),
            config.getoption("--harness-audit-strict"),
            not config.getoption("--harness-no-blame"),
            config.getoption("--harness-unchecked"),
            self.session.look,
        )
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        try:
            for name in audits:
                if terminal:
                    terminal.ensure_newline()
                    terminal.write(f"audited {name}\n", flush=True)
        except DeclarationError as error:
            self.journal.add(_problem(f"harness_audit_unsupported: {error}"))
        return outcome

    def judge(self) -> bool:
        ops = merged_audits(self.journal)
        self._problems = self.journal.problems(AUDIT) or list(map(_problem, self._gaps(ops)))
        return bool(self._problems) or any(each.failed for each in ops)

    def _gaps(self, ops: Sequence[AuditRecord]) -> Iterator[str]:
        for name in self._namespaces:
            own = [each for each in ops if each.case.startswith((f"{name}::", f"{name}."))]
            if not own:
                yield f"Nothing was audited in {name!r}: the tests loaded no such op."
            elif not any(each.was_tested for each in own):
                yield f"Nothing was audited in {name!r}: no test made a usable call."

    def records(self) -> list[Record]:
        return self._problems

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.config.option.collectonly:
            return
        ops, is_verbose = merged_audits(self.journal), self.config.get_verbosity() > 0
        for title, text in audit_sections(ops, self._problems, is_verbose):
            terminalreporter.section(title)
            terminalreporter.line(text)


def _problem(text: str) -> Record:
    found = Finding("crash", "not_audited", text, at_fault="setup", observed=text)
    return Record.of_finding("the audit", AUDIT, found)

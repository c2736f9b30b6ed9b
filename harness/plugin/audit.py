"""`--harness-audit`: records calls during the tests, audits them after, and prints a table."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Generator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.model.errors import DeclarationError
from harness.reporting.audit_table import AuditResults, OpResult

if TYPE_CHECKING:
    from harness.auditing.recorded_calls import Recorder


class AuditSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        named = ",".join(config.getoption("--harness-audit")).split(",")
        self._results = AuditResults([name.strip().removesuffix("::") for name in named])
        self._recorder: Recorder | None = None
        calls = str(config.getini("harness_audit_calls"))
        if not calls.isdecimal():
            raise pytest.UsageError(f"harness_audit_calls takes a whole number; got {calls!r}.")
        self._most_audited = int(calls)
        shared = getattr(config, "workerinput", {}).get("harness_claims", "")
        # A worker on another machine has no such folder, and keeps to the bounds by itself.
        self._owns_claims = not (shared and Path(shared).is_dir())
        self._claims = Path(
            tempfile.mkdtemp(prefix="harness-audit-") if self._owns_claims else shared
        )

    def pytest_unconfigure(self) -> None:
        if self._owns_claims:
            shutil.rmtree(self._claims, ignore_errors=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["harness_claims"] = str(self._claims)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if sent := getattr(node, "workeroutput", {}).get("harness_audit"):
            self._results.merge(sent)
        elif error:
            self._results.errors.append(
                "A worker died, and the calls that it held were not audited."
            )

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._recorder:
            self._recorder.test = nodeid

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._config.pluginmanager.has_plugin("dsession") or self._config.option.collectonly:
            return (yield)
        from harness.auditing.recorded_calls import Recorder

        self._recorder = Recorder(self._results.namespaces, self._most_audited, self._claims)
        with self._recorder.recording():
            outcome = yield
        try:
            self._audit(self._recorder)
        except DeclarationError as error:
            self._results.errors.append(f"harness_audit_unsupported: {error}")
        return outcome

    def _audit(self, recorder: Recorder) -> None:
        ops, terminal = self._results.ops, self._config.pluginmanager.get_plugin("terminalreporter")
        ops.update((name, OpResult()) for name in recorder.ops())
        for name, calls in recorder.calls.items():  # This stands if the audits are interrupted.
            is_kept = calls.to_audit or calls.to_check
            ops[name].left_out = "the run ended first" if is_kept else calls.left_out
        strict = self._config.getoption("--harness-audit-strict")
        blame = not self._config.getoption("--harness-no-blame")
        unsupported = self._config.getini("harness_audit_unsupported")
        unchecked = self._config.getoption("--harness-unchecked")
        for name, report in recorder.audits(unsupported, strict, blame, unchecked):
            calls = recorder.calls[name]
            ops[name] = OpResult.of(report, len(calls.to_audit), len(calls.to_check))
            if terminal:
                terminal.ensure_newline()
                terminal.write(f"audited {name}\n", flush=True)
        for name, calls in recorder.calls.items():
            ops[name].left_out = calls.left_out

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if hasattr(self._config, "workerinput"):
            vars(self._config)["workeroutput"]["harness_audit"] = asdict(self._results)
        elif self._results.failed and not (exitstatus or self._config.option.collectonly):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_last_line(self, exitstatus: int) -> Generator[None]:
        """pytest's own counts only the tests."""
        yield
        config, terminal = self._config, self._config.pluginmanager.get_plugin("terminalreporter")
        is_judged = not (hasattr(config, "workerinput") or config.option.collectonly)
        if terminal and is_judged and self._results.failed and not exitstatus:
            terminal.line("The tests passed, but the audit fails the run.", red=True)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._config.option.collectonly:
            return
        for title, text in self._results.sections(self._config.get_verbosity() > 0):
            terminalreporter.section(title)
            terminalreporter.line(text)

"""`--harness-device`: which GPU each worker gets, and what happens when one is poisoned."""

import os
from collections.abc import Generator
from typing import Any

import pytest

from harness.plugin.workers import WITHDRAWN, replace_workers
from harness.system import gpus

_POISONED = (
    "An earlier test left this process's CUDA context unusable. With -n, its worker is replaced "
    "and the rest run."
)


def room_for_workers(config: pytest.Config) -> list[int]:
    per_worker = str(config.getini("harness_gpu_mib_per_worker"))
    if not per_worker.isdecimal() or not int(per_worker):
        raise pytest.UsageError(f"harness_gpu_mib_per_worker takes MiB; got {per_worker!r}.")
    try:
        return gpus.places(gpus.free_memory(), int(per_worker))
    except gpus.NoGpuError as error:
        raise pytest.UsageError(
            f"--harness-device cuda needs an NVIDIA GPU, but {error}."
        ) from None


class DeviceSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker = getattr(config, "workerinput", None)
        self._room = [] if self._worker else room_for_workers(config)
        self._gpus: dict[Any, int] = {}  # By worker.
        self._is_poisoned = False
        self._retiring: set[Any] = set()
        self._cells_run = 0
        replace_workers(config)
        if not self._worker and getattr(config.option, "maxworkerrestart", "") is None:
            config.option.maxworkerrestart = "1000"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._gpus[node] = gpus.next_gpu(self._room, self._gpus.values())
        node.workerinput["harness_gpu"] = self._gpus[node]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._gpus.pop(node, None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        """Selects the GPU, before any case file can put a tensor on the first."""
        if self._config.pluginmanager.has_plugin("dsession"):
            return
        from harness._torch import devices

        if problem := devices.why_unavailable("cuda"):
            raise pytest.UsageError(f"--harness-device cuda cannot run: {problem}.")
        chosen = self._worker["harness_gpu"] if self._worker else gpus.next_gpu(self._room, [])
        given = devices.gpu_from_torchrun()
        devices.select_gpu(chosen if given is None else given)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        from harness._torch import devices

        report = yield
        if not self._is_poisoned and devices.is_poisoned():
            self._is_poisoned = vars(report)["harness_poisoned"] = True
            if not report.failed and not hasattr(report, "wasxfail"):
                report.outcome, report.longrepr = "failed", "The test left a CUDA error behind."
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if self._is_poisoned:
            pytest.skip(_POISONED)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        if self._is_poisoned and self._worker:
            os._exit(1)  # Only a new process gets a new context. The test's reports have been sent.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if getattr(report, "harness_poisoned", False):
            self._retiring.add(getattr(report, "node", None))
        self._cells_run += report.when == "call" and not report.skipped

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, report: Any) -> None:
        if report.node in self._retiring:  # The test has had its own report.
            report.outcome = WITHDRAWN

    @property
    def _ran_nothing(self) -> bool:
        return not (self._worker or self._cells_run or self._config.option.collectonly)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._ran_nothing and not exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._ran_nothing:
            terminalreporter.line("Nothing ran on the GPU, so this run fails.", red=True)

"""Has xdist go on after the test in which a worker died, under every `--dist`."""

from typing import Any

import pytest

WITHDRAWN = "withdrawn"  # The outcome of a crash report that must not be counted.
_NAME = "torch-op-harness-workers"


def replace_workers(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Replacing(config), _NAME)


class _Replacing:
    """`loadscope`, `loadfile` and `loadgroup` give the fatal test to one worker after another."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reported: set[Any] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        controller: Any = self._config.pluginmanager.get_plugin("dsession")
        # `each` forgets what a replacement has collected, and so drops its tests if it dies too.
        if error and (collections := getattr(controller.sched, "node2collection", None)):
            collections.setdefault(node, next(iter(collections.values())))
        units = getattr(controller.sched, "assigned_work", {}).get(node, {}) if error else {}
        pending = ((unit, test) for unit in units.values() for test in unit if not unit[test])
        if found := next(pending, None):
            unit, test = found
            unit[test] = True
            controller.handle_crashitem(test, node)
            self._reported.add(node)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, report: Any) -> None:
        if report.node in self._reported:  # xdist now names the next test, which it will rerun.
            report.outcome = WITHDRAWN

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("", "", "") if str(report.outcome) == WITHDRAWN else None

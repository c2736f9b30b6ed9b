"""A kernel that kills its process, or never returns, fails its own cell."""

import faulthandler
import os
import types
from collections.abc import Callable, Generator
from typing import Any

import pytest

from harness._torch.patches import Patch
from harness.plugin.stash import RECORD

_GRACE = 5  # Seconds, for pytest-timeout to act first.


def default_timeout(config: pytest.Config) -> list[pytest.MarkDecorator]:
    """A timeout mark, unless the user has set a timeout or switched the plugin off."""
    if not config.pluginmanager.has_plugin("timeout"):
        return []
    chosen = config.getoption("timeout"), os.environ.get("PYTEST_TIMEOUT"), config.getini("timeout")
    return [] if any(each not in (None, "") for each in chosen) else [pytest.mark.timeout(600)]


def under_name(name: str, path: str, line: int, task: Callable[[], None]) -> None:
    """Runs the task in a frame of this name, since a process that dies prints only its stack."""
    __tracebackhide__ = True
    code = (lambda task: task()).__code__.replace(
        co_name=name, co_filename=path, co_firstlineno=line
    )
    types.FunctionType(code, {"__tracebackhide__": True})(task)


class Faults:
    def __init__(self, config: pytest.Config, is_cell: Callable[[str], bool]) -> None:
        self._config = config
        self._is_cell = is_cell
        self._terminal: int | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        """Allows one more restart. xdist stops at four, and one kernel dies in all 16 modes."""
        controller = self._config.pluginmanager.get_plugin("dsession")
        if (
            report.failed
            and self._is_cell(crashitem)
            and self._config.option.maxworkerrestart is None
        ):
            limit = vars(controller).get(Patch.RESTARTS.attribute)
            vars(controller)[Patch.RESTARTS.attribute] = limit and limit + 1

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(
        self, item: pytest.Item, settings: Any
    ) -> Generator[None, Any, Any]:
        """Adds a native watchdog, since pytest-timeout's signal waits for a C++ kernel."""
        from pytest_timeout import is_debugging  # type: ignore[import-untyped]

        if RECORD in item.stash and not is_debugging():
            self._terminal = os.dup(2)
            faulthandler.dump_traceback_later(
                settings.timeout + _GRACE, file=self._terminal, exit=True
            )
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, Any]:
        if self._terminal is not None:
            faulthandler.cancel_dump_traceback_later()
            os.close(self._terminal)
            self._terminal = None
        return (yield)

"""`--harness-modes` and the ini setting `harness_modes`: the modes of a run."""

import re
from typing import Any

import pytest

from harness.model.errors import DeclarationError
from harness.model.modes import OWN, matrix, select
from harness.model.report import count
from harness.plugin.stash import IS_LEFT_OUT, RECORD
from harness.runners import RUNNERS


def modes_of_run(config: pytest.Config) -> list[str]:
    """The selector; empty if each case decides."""
    text = config.getoption("--harness-modes") or config.getini("harness_modes")
    return re.findall(r"[^,\s]+", text)


class ModeSelection:
    def __init__(self, config: pytest.Config) -> None:
        self._left_out = ""
        others = [mode for runner in RUNNERS.values() for mode in runner.modes]
        others += matrix([OWN], ["functionalization", "grad"])
        try:
            select(modes_of_run(config), matrix(), others)
        except DeclarationError as error:
            name = "--harness-modes" if config.getoption("--harness-modes") else "harness_modes"
            raise pytest.UsageError(f"{name}: {error}") from None

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if left_out := [item for item in items if item.stash.get(IS_LEFT_OUT, False)]:
            config.hook.pytest_deselected(items=left_out)
            items[:] = [item for item in items if not item.stash.get(IS_LEFT_OUT, False)]
            self._left_out = _describe(left_out, items)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if "quick" in modes_of_run(terminalreporter.config) and self._left_out:
            terminalreporter.line(self._left_out)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        getattr(session.config, "workeroutput", {})["harness_left_out"] = self._left_out

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._left_out = getattr(node, "workeroutput", {}).get("harness_left_out", self._left_out)


def _describe(left_out: list[pytest.Item], kept: list[pytest.Item]) -> str:
    cases, ran = (
        {x.stash[RECORD].case for x in each if RECORD in x.stash} for each in (left_out, kept)
    )
    modes = {each.stash[RECORD].mode for each in left_out if RECORD in each.stash}
    whole = f", and {count(len(cases - ran), 'case')} altogether" if cases - ran else ""
    return (
        f"`quick` left out {count(len(left_out), 'cell')} in {count(len(modes), 'mode')}{whole}. "
        "--harness-modes=standard runs all 16."
    )

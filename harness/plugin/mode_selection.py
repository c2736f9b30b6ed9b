"""`--harness-modes` and the ini setting `harness_modes`: the modes of a run."""

import re
from typing import Any

import pytest

from harness.model.errors import DeclarationError
from harness.model.modes import EAGER, ONLY_EAGER, OWN, matrix, select
from harness.model.report import count
from harness.plugin.stash import IS_LEFT_OUT, RECORD


def _words(config: pytest.Config) -> list[str]:
    text = config.getoption("--harness-modes") or config.getini("harness_modes")
    return re.findall(r"[^,\s]+", text)


def modes_of_run(config: pytest.Config) -> list[str]:
    """The selector for cases; empty if each decides."""
    return [each for each in _words(config) if each != EAGER]


def audits_only_in_eager(config: pytest.Config) -> bool:
    return EAGER in _words(config)


class ModeSelection:
    def __init__(self, config: pytest.Config) -> None:
        self._left_out = ""
        if audits_only_in_eager(config):
            patch = pytest.MonkeyPatch()
            patch.setenv(ONLY_EAGER, "1")
            config.add_cleanup(patch.undo)
        from harness.runners import (
            RUNNERS,
        )  # It imports torch, which an audit's controller need not.

        others = [mode for runner in RUNNERS.values() for mode in runner.modes]
        others += matrix([OWN], ["functionalization", "grad"])
        try:
            select(None if _words(config) == [EAGER] else modes_of_run(config), matrix(), others)
        except DeclarationError as error:
            name = "--harness-modes" if config.getoption("--harness-modes") else "harness_modes"
            raise pytest.UsageError(f"{name}: {error}") from None

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        def is_left_out(item: pytest.Item) -> bool:
            return item.stash.get(IS_LEFT_OUT, False) or (is_eager and RECORD in item.stash)

        is_eager = _words(config) == [EAGER]
        if left_out := list(filter(is_left_out, items)):
            config.hook.pytest_deselected(items=left_out)
            items[:] = [item for item in items if not is_left_out(item)]
            self._left_out = _describe(left_out, items) if "quick" in _words(config) else ""
            if is_eager:
                cells = count(len(left_out), "cell")
                self._left_out = f"`eager` compiles nothing, so it left out {cells} of cases."

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._left_out:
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

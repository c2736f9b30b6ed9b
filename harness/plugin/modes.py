"""`--harness-modes` and the ini setting `harness_modes`: the modes of a run."""

import re

import pytest

from harness.model.errors import DeclarationError
from harness.model.modes import OWN, matrix, select
from harness.plugin.stash import IS_LEFT_OUT
from harness.runners import RUNNERS


def modes_of_run(config: pytest.Config) -> list[str]:
    """The selector; empty if each case decides."""
    text = config.getoption("--harness-modes") or config.getini("harness_modes")
    return re.findall(r"[^,\s]+", text)


class ModeSelection:
    def __init__(self, config: pytest.Config) -> None:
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

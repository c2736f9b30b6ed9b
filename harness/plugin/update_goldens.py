"""`--update-goldens`: whether a run is an update, and which projects it covers whole."""

import os
from pathlib import Path

import pytest

# Options with which a run may leave out cells.
_NARROWING = (
    *("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise"),
    "harness_shard",
    *("collectonly", "setuponly", "setupplan"),
)


def is_update(config: pytest.Config) -> bool:
    accept = os.environ.get("EXPECTTEST_ACCEPT", "") not in ("", "0")
    return accept or bool(config.getoption("--update-goldens", default=False))


def runs_whole(config: pytest.Config, project: Path) -> bool:
    if any(getattr(config.option, name, None) for name in _NARROWING):
        return False
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS:
        return True
    folders = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    return any((project / "cases").resolve().is_relative_to(folder) for folder in folders)

"""`--harness-report`: the files that a run is written to."""

from pathlib import Path

import pytest

from harness.reporting.report_files import why_unwritable


def report_paths(config: pytest.Config) -> list[Path]:
    return [config.invocation_params.dir / name for name in config.getoption("--harness-report")]


def check_report_paths(config: pytest.Config) -> None:
    for problem in filter(None, map(why_unwritable, report_paths(config))):
        raise pytest.UsageError(f"--harness-report {problem}")

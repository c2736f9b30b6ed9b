"""`--harness-baseline` and `--harness-update-baseline`, for a watch and an audit."""

from pathlib import Path

import pytest

from harness.results.baseline import Baseline, BaselineError


def baseline_file(config: pytest.Config) -> Path | None:
    name = config.getoption("--harness-baseline")
    return config.invocation_params.dir / name if name else None


def read_baseline(config: pytest.Config) -> Baseline:
    is_update = config.getoption("--harness-update-baseline")
    if not (file := baseline_file(config)):
        if is_update:
            raise pytest.UsageError("--harness-update-baseline needs --harness-baseline FILE.")
        return Baseline()
    try:
        return Baseline.read(file, is_update)
    except BaselineError as error:
        raise pytest.UsageError(f"--harness-baseline: {error}.") from None

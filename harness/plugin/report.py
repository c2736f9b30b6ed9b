"""`--harness-report`: writes a run as a page, as JSON or as Markdown."""

import json
import tempfile
from pathlib import Path
from typing import Any

import pytest

from harness.reporting import markdown
from harness.system.files import write_atomically


def report_paths(config: pytest.Config) -> list[Path]:
    return [config.invocation_params.dir / name for name in config.getoption("--harness-report")]


def check_report_paths(config: pytest.Config) -> None:
    """Refuses a file that cannot be written, before a run that may be long."""
    for path in report_paths(config):
        if path.suffix.lower() not in (".html", ".htm", ".json", ".md") or path.is_dir():
            raise pytest.UsageError(
                f"--harness-report takes a .html, .json or .md file; got {path}."
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise pytest.UsageError(f"--harness-report cannot write {path}: {error}.") from None


def write_report(path: Path, data: dict[str, Any]) -> None:
    if path.suffix.lower() == ".json":
        text = json.dumps(data, indent=1) + "\n"
    elif path.suffix.lower() == ".md":
        text = markdown.render(data)
    else:
        from harness.reporting.page import render

        text = render(data)
    write_atomically(path, text.encode(errors="backslashreplace"))

"""Writes a run as a page, as JSON or as Markdown."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.model.errors import display_path
from harness.reporting import markdown
from harness.system.files import write_atomically


def why_unwritable(path: Path) -> str:
    """What is wrong with a report's path, in words that follow the flag. A run may be long."""
    if path.suffix.lower() not in (".html", ".htm", ".json", ".md") or path.is_dir():
        return f"takes a .html, .json or .md file; got {path}."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        return f"cannot write {path}: {error}."
    return ""


def write_report(path: Path, data: dict[str, Any]) -> None:
    if path.suffix.lower() == ".json":
        text = json.dumps(data, indent=1) + "\n"
    elif path.suffix.lower() == ".md":
        text = markdown.render(data)
    else:
        from harness.reporting.page import render

        text = render(data)
    write_atomically(path, text.encode(errors="backslashreplace"))


def write_reports(paths: Sequence[Path], data: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Writes each report. Returns a line for each that is written, and for each that is not."""
    written, errors = [], []
    for path in paths:
        try:
            write_report(path, data)
        except OSError as error:
            errors.append(f"Cannot write the report {path}: {error.strerror}.")
        else:
            written.append(f"report: {display_path(path)}")
    return written, errors

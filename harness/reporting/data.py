"""`--harness-report`: a run as the plain data that docs/upgrading.md describes."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from harness.model.report import GraphChange
from harness.reporting.groups import Group, Member
from harness.reporting.terminal import Cell
from harness.system.files import write_atomically

FORMAT = 1


def report_paths(config: pytest.Config) -> list[Path]:
    return [config.invocation_params.dir / name for name in config.getoption("--harness-report")]


def check_report_paths(config: pytest.Config) -> None:
    """Before the run, which may be long."""
    for path in report_paths(config):
        if path.suffix.lower() not in (".html", ".htm", ".json") or path.is_dir():
            raise pytest.UsageError(f"--harness-report takes a .html or .json file; got {path}.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise pytest.UsageError(f"--harness-report cannot write {path}: {error}.") from None


def report_data(
    cells: Iterable[Cell], groups: Sequence[Group], is_update: bool, status: int
) -> dict[str, Any]:
    ordered = sorted(cells, key=lambda cell: (cell.record.case, cell.mode.rank))
    diffs: dict[GraphChange, int] = {}
    for cell in ordered:
        for change in cell.record.changes:
            diffs.setdefault(change, len(diffs))

    def member(each: Member) -> dict[str, Any]:
        diff = diffs[each.change] if each.change else None
        return {"case": each.case, "mode": each.mode, "diff": diff}

    return {
        "format": FORMAT,
        "torch": sorted({cell.record.torch for cell in ordered} - {""}),
        "devices": sorted({cell.record.ran_on for cell in ordered} - {""}),
        "update": is_update,
        "exit_status": int(status),
        "groups": [
            {
                "severity": group.severity,
                "title": group.title,
                "also": group.also,
                "bytes": group.bytes,
                "example": member(group.example),
                "members": [member(each) for each in group.members],
            }
            for group in groups
        ],
        "cells": [
            {
                "id": cell.nodeid,
                "case": cell.record.case,
                "mode": cell.record.mode,
                "outcome": cell.outcome,
                "reason": cell.text,
                "rerun": cell.record.rerun,
                "failures": [asdict(each) for each in cell.record.failures],
                "diffs": [diffs[change] for change in cell.record.changes],
                "writes": [asdict(each) for each in cell.record.writes],
            }
            for cell in ordered
        ],
        "diffs": [
            {
                "stage": change.stage,
                "before": change.before,
                "after": change.after,
                "edits": [edit.text for edit in change.edits],
            }
            for change in diffs
        ],
    }


def write_report(path: Path, data: dict[str, Any]) -> None:
    if path.suffix.lower() == ".json":
        text = json.dumps(data, indent=1) + "\n"
    else:
        from harness.reporting.page import render

        text = render(data)
    write_atomically(path, text.encode(errors="backslashreplace"))

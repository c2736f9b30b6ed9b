"""A run as the plain data that docs/reference.md describes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from harness.graphs.diff.changes import GraphChange
from harness.graphs.diff.places import place_lines
from harness.graphs.notes import Place
from harness.model.findings import Failure, Finding
from harness.model.unchecked import count_by_cause
from harness.reporting.causes import group_cells
from harness.reporting.groups import Member
from harness.results.record import Record

FORMAT = 1


def report_data(cells: Sequence[Record], is_update: bool, status: int) -> dict[str, Any]:
    groups = group_cells(cells)
    ordered = sorted(cells, key=lambda cell: (cell.case, cell.parsed_mode.rank))
    diffs: dict[GraphChange, int] = {}
    for cell in ordered:
        for change in cell.changes:
            diffs.setdefault(change, len(diffs))

    def member(each: Member) -> dict[str, Any]:
        diff = diffs[each.change] if each.change else None
        return {"case": each.case, "mode": each.mode, "diff": diff}

    return {
        "format": FORMAT,
        "torch": sorted({cell.torch for cell in ordered} - {""}),
        "devices": sorted({cell.ran_on for cell in ordered} - {""}),
        "update": is_update,
        "exit_status": int(status),
        "unchecked": count_by_cause(cell.unchecked for cell in ordered),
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
                "id": cell.nodeid or f"{cell.case}[{cell.mode}]",
                "case": cell.case,
                "mode": cell.mode,
                "outcome": cell.outcome,
                "reason": cell.reason,
                "served_by": cell.served_by,
                "rerun": cell.rerun,
                "failures": list(map(_failure, cell.failures)),
                "torch_faults": list(map(_failure, cell.torch_faults)),
                "unchecked": [
                    {"code": each.code, "sentence": each.sentence} for each in cell.unchecked
                ],
                "diffs": [diffs[change] for change in cell.changes],
                "writes": _writes(cell.findings),
                "checkpoints": cell.coverage._asdict(),
                "depths": [
                    asdict(x) for x in next((y.depths for y in cell.findings if y.depths), ())
                ],
            }
            for cell in ordered
        ],
        "diffs": [
            {
                "stage": change.stage,
                "before": change.before,
                "after": change.after,
                "edits": [edit.text for edit in change.edits],
                "places": [list(map(asdict, edit.places)) for edit in change.edits],
            }
            for change in diffs
        ],
    }


def edit_places(change: Mapping[str, Any], most: int) -> Iterator[tuple[str, list[str]]]:
    """Each edit of an entry of `diffs`, with the lines that say where it is."""
    for edit, places in zip(change["edits"], change["places"], strict=True):
        yield edit, list(place_lines((Place(**each) for each in places), most))


def torch_faults(data: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """For each case, the first cell in which a varied call has met a bug of torch."""
    cells = (cell for cell in reversed(data["cells"]) if cell.get("torch_faults"))
    return reversed({cell["case"]: cell for cell in cells}.values())


def _failure(failure: Failure) -> dict[str, Any]:
    data = asdict(failure)
    return {key: data[key] for key in ("mode", "kind", "message", "blame")}


def _writes(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return list(map(asdict, dict.fromkeys(each.writes for each in findings if each.writes)))

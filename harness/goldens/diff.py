"""Compares a cell's graphs with its golden."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

from harness.goldens.store import Slot
from harness.goldens.table import STAGES, Golden, Version, format_version
from harness.modes import Mode
from harness.report import finding


def graph_changes(
    slot: Slot, golden: Golden, mode: Mode, version: Version, graphs: Mapping[str, str]
) -> str | None:
    expected = golden.graphs(mode, version)
    if expected == graphs:
        return None
    if not expected:
        state = "has no graph for this mode" if golden.histories else "is missing"
        return f"The golden {slot} {state}. Record it with --update-goldens."
    findings = [
        finding(
            f"The {stage} graph differs from the golden {slot}",
            difflib.unified_diff(
                expected.get(stage, "").splitlines(),
                graphs.get(stage, "").splitlines(),
                "golden",
                "this run",
                lineterm="",
            ),
        )
        for stage in STAGES
        if expected.get(stage) != graphs.get(stage)
    ]
    if version not in golden.versions:
        recorded = ", ".join(map(format_version, sorted(golden.versions)))
        findings.append(
            f"It was recorded with torch {recorded}; this is {format_version(version)}."
        )
    return "\n".join(findings)

"""Compares a cell's graphs with its golden."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

from harness.goldens.store import Slot
from harness.goldens.table import Golden, Version, format_version
from harness.modes import Mode
from harness.report import finding
from harness.stages import STAGES


def graph_changes(
    slot: Slot,
    golden: Golden,
    mode: Mode,
    version: Version,
    graphs: Mapping[str, str],
    device: str = "cpu",
) -> str | None:
    expected = golden.graphs(mode, version, device)
    if expected == graphs:
        return None
    if not expected:
        state = "is missing" if golden.is_empty else "has no graph for this mode"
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
    if device != "cpu":
        findings.append(f"This run is on {device}. An update here leaves the CPU's graphs alone.")
    elif version not in golden.versions:
        recorded = ", ".join(map(format_version, sorted(golden.versions)))
        findings.append(
            f"It was recorded with torch {recorded}; this is {format_version(version)}."
        )
    return "\n".join(findings)


def lost_edit(slot: Slot, expected: Mapping[str, str], graphs: Mapping[str, str]) -> str | None:
    """A pass or a backend that no longer does anything is no change to accept unread."""

    def editors(texts: Mapping[str, str]) -> set[str]:
        passed = texts.get("before_pass") != texts.get("after_pass")
        return {"pass"} if passed else {"backend"} if "rewritten" in texts else set()

    for editor in editors(expected) - editors(graphs):
        return finding(
            f"In the golden {slot} your {editor} changes the graph, and now it does not",
            [
                "--update-goldens does not accept that by itself. If it is intended, say so with "
                "an expectation such as calls(fused_op, 0), or delete the golden."
            ],
        )
    return None

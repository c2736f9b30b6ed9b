"""Compares a cell's graphs with its golden."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from harness.goldens.store import Slot
from harness.goldens.table import Golden, Version, format_version
from harness.graphs.diff.rows import side_by_side, unified
from harness.graphs.diff.statements import read_statements
from harness.model.report import GraphChange, finding
from harness.model.stages import PASS_STAGES


def describe_missing(slot: Slot, golden: Golden) -> str:
    state = "is missing" if golden.is_empty else "has no graph for this mode"
    return f"The golden {slot} {state}. Record it with --update-goldens."


def describe_changes(
    slot: Slot, golden: Golden, changes: Sequence[GraphChange], version: Version, device: str
) -> str:
    findings = [
        finding(
            f"The {change.stage} graph differs from the golden {slot}",
            [
                *(f"* {edit.text}" for edit in change.edits),
                "--- golden",
                "+++ this run",
                *unified(side_by_side(change.before, change.after)),
            ],
        )
        for change in changes
    ]
    if device != "cpu":
        findings.append(f"This run is on {device}. An update here leaves the CPU's graphs alone.")
    elif version not in golden.versions:
        recorded = ", ".join(map(format_version, sorted(golden.versions)))
        findings.append(
            f"It was recorded with torch {recorded}; this is {format_version(version)}."
        )
    return "\n".join(findings)


def lost_edit(
    slot: Slot, expected: Mapping[str, str], graphs: Mapping[str, str], counted: Collection[str]
) -> str | None:
    """A pass or a backend that does less than it did is no change to accept unread.

    `counted` are the bare names of the ops whose number in the result the case itself states.
    """
    for editor, stages in (("pass", PASS_STAGES), ("backend", ("dynamo", "rewritten"))):
        (before, after), (now_before, now_after) = (
            [texts.get(stage, "") for stage in stages] for texts in (expected, graphs)
        )
        if not after or after == before:
            continue
        lost = (_ops(after) - _ops(before)) - (_ops(now_after) - _ops(now_before))
        touched = {*(_ops(after) - _ops(before)), *(_ops(before) - _ops(after))}
        is_stated = any(name.split(".")["." in name] in counted for name in touched)
        if (lost or now_after in ("", now_before)) and not is_stated:
            now = f"puts in less of {', '.join(sorted(lost))}" if lost else "changes nothing"
            return finding(
                f"In the golden {slot} your {editor} changes the graph, and now it {now}",
                [
                    "--update-goldens does not accept that by itself. If it is intended, say so "
                    "with an expectation such as calls(fused_op, 0), or delete the golden."
                ],
            )
    return None


def _ops(text: str) -> Counter[str]:
    statements = read_statements(text)
    return Counter(each.op for each in statements if each.is_custom or each.builtin)

"""Holds one cell's graphs against its golden, and decides whether an update may record them."""

import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.goldens.migration import as_recorded, has_old_texts
from harness.goldens.store import GoldenError, Slot
from harness.goldens.table import IN_FORMAT_1, Golden, Version, format_version
from harness.graphs.canonical import in_format_1
from harness.graphs.compilation import Printout
from harness.graphs.diff.changes import FUSION, GraphChange
from harness.graphs.diff.edits import changes_between
from harness.graphs.diff.places import place_lines
from harness.graphs.diff.rows import side_by_side, unified
from harness.graphs.diff.statements import read_statements
from harness.graphs.notes import Place
from harness.model.findings import KINDS_WITH_RIGHT_VALUES, Failure, Finding, paragraph
from harness.model.modes import Mode
from harness.model.report import count
from harness.model.stages import PASS_STAGES

# The codes of findings.
CHANGED, MISSING, UNREADABLE, LOST_EDIT = "changed", "missing", "unreadable", "lost_edit"


@dataclass(frozen=True)
class CellGraphs:
    slot: Slot
    mode: Mode
    version: Version
    device: str
    graphs: Mapping[str, str]
    # Each only where the golden makes it necessary.
    in_format_1: Mapping[str, str] = field(default_factory=dict)
    places: Mapping[str, Sequence[Place | None]] = field(default_factory=dict)

    def changes_from(self, golden: Golden) -> list[GraphChange]:
        expected = golden.graphs(self.mode, self.version, self.device)
        pair = expected, as_recorded(golden, expected, self.graphs, self.in_format_1)
        before, after = ({k: x.removeprefix(IN_FORMAT_1) for k, x in y.items()} for y in pair)
        return changes_between(before, after, self.places) if expected else []


@dataclass(frozen=True)
class GoldenVerdict:
    findings: list[Finding] = field(default_factory=list)
    changes: list[GraphChange] = field(default_factory=list)
    update: CellGraphs | None = None  # It has no graphs if they must not be recorded.
    is_in_format_1: bool = False


def judge_golden(
    cell: CellGraphs,
    printout: Printout,
    failures: Sequence[Failure],
    known: Sequence[Failure],
    is_update: bool,
    is_stated: Callable[[str], bool],
) -> GoldenVerdict:
    """Judges a cell that has had its other checks.

    `is_stated` tells whether the case itself says how often an op, by its bare name, is left.
    """
    refused = replace(cell, graphs={}) if is_update else None
    # The graph of a miscompile is neither worth keeping nor worth a second failure.
    if any(each.kind not in KINDS_WITH_RIGHT_VALUES for each in [*failures, *known]):
        return GoldenVerdict(update=refused)
    try:
        golden = cell.slot.peek()
    except GoldenError as error:
        return GoldenVerdict([Finding("golden", UNREADABLE, str(error))], update=refused)
    expected = golden.graphs(cell.mode, cell.version, cell.device)
    if not (expected or cell.graphs):  # Its runner makes none.
        return GoldenVerdict()
    if is_old := has_old_texts(golden, expected):
        cell = replace(cell, in_format_1=printout.texts(in_format_1))
    if expected and expected != as_recorded(golden, expected, cell.graphs, cell.in_format_1):
        cell = replace(cell, places=printout.places())
    if is_update:
        is_failing = any(each.kind != "unchecked" for each in failures)
        lost = list(_lost_edits(cell, golden, printout, is_stated))[:1]
        return GoldenVerdict(lost, update=refused if lost or is_failing else cell)
    if not expected:
        state = "is missing" if golden.is_empty else "has no graph for this mode"
        headline = f"The golden {cell.slot} {state}. Record it with --update-goldens."
        return GoldenVerdict([Finding("golden", MISSING, headline)])
    changes = cell.changes_from(golden)
    return GoldenVerdict([_changed(cell, golden, each) for each in changes], changes, None, is_old)


def _changed(cell: CellGraphs, golden: Golden, change: GraphChange) -> Finding:
    details = []
    for edit in change.edits:
        details += [f"* {edit.text}", *(f"  {line}" for line in place_lines(edit.places, 3))]
    details += ["--- golden", "+++ this run", *unified(side_by_side(change.before, change.after))]
    if cell.device != "cpu":
        details += [f"This run is on {cell.device}. An update here leaves the CPU's graphs alone."]
    elif cell.version not in golden.versions:
        now, *earlier = map(format_version, [cell.version, *sorted(golden.versions)])
        details += [f"It was recorded with torch {', '.join(earlier)}; this is {now}."]
    headline = f"The {change.stage} graph differs from the golden {cell.slot}"
    digest = str(zlib.crc32((change.before + change.after).encode(errors="replace")))
    return Finding("golden", CHANGED, headline, details, subject=change.stage, observed=digest)


def _lost_edits(
    cell: CellGraphs, golden: Golden, printout: Printout, is_stated: Callable[[str], bool]
) -> Iterator[Finding]:
    """Finds a pass or a backend that does less than it did. That is no change to accept unread."""
    expected = golden.graphs(cell.mode, cell.version, cell.device)
    for editor, stages in (("pass", PASS_STAGES), ("backend", ("dynamo", "rewritten"))):
        (before, after), (now_before, now_after) = (
            [texts.get(stage, "") for stage in stages] for texts in (expected, cell.graphs)
        )
        if not after or after == before:
            continue
        had, has = _ops(after) - _ops(before), _ops(now_after) - _ops(now_before)
        lost = had - has
        touched = {*(_ops(after) - _ops(before)), *(_ops(before) - _ops(after))}
        bare_names = [name.split(".")["." in name] for name in touched] or [""]
        if (lost or now_after in ("", now_before)) and not any(map(is_stated, bare_names)):
            now = f"puts in {_times(lost, has, had)}" if lost else "changes nothing"
            headline = f"In {cell.slot} your {editor} changes the graph, and now it {now}"
            details = list(_where_lost(cell.changes_from(golden), stages[1], lost))
            runs = (run for each in printout.compilations for run in each.passes)
            reasons = dict.fromkeys(each for run in runs for each in run.misses)
            details += [paragraph("Why its patterns match no more:", reasons)] if reasons else []
            details += [f"It also puts in {_times(has - had, has, had)}."] if has - had else []
            advice = (
                "--update-goldens does not accept that by itself. If it is intended, say so "
                "with an expectation such as calls(fused_op, 0), or delete the golden."
            )
            observed = " ".join(sorted(lost))
            yield Finding("golden", LOST_EDIT, headline, [*details, advice], observed=observed)


def _times(ops: Iterable[str], has: Counter[str], had: Counter[str]) -> str:
    return ", ".join(f"{op} {count(has[op], 'time')}, not {had[op]}" for op in sorted(ops))


def _where_lost(changes: Iterable[GraphChange], stage: str, ops: Container[str]) -> Iterator[str]:
    for edit in (x for change in changes if change.stage == stage for x in change.edits):
        if edit.cost == FUSION and edit.op in ops:
            yield edit.text
            yield from (f"  {line}" for line in place_lines(edit.places, 3))


def _ops(text: str) -> Counter[str]:
    statements = read_statements(text)
    return Counter(each.op for each in statements if each.is_custom or each.builtin)

"""A watched run as lines of text."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from harness.model.findings import Failure
from harness.model.limits import MIB
from harness.model.report import Coverage, count
from harness.model.unchecked import CAUSES
from harness.reporting.causes import group_cells
from harness.reporting.group_lines import group_lines
from harness.reporting.watched_functions import percent, row_line
from harness.reporting.watched_run import WatchedRun
from harness.results.graph_record import GraphRecord

_SHOWN = 5


def sections(run: WatchedRun, width: int, whole: bool) -> Iterator[tuple[str, list[str]]]:
    changes = [line for line, _ in group_lines(group_cells(run.golden_cells), width, whole, "")]
    if any(each.outcome == "golden" for each in run.golden_cells):
        changes.append("Accept the graphs with --update-goldens.")
    parts = {
        "watch: findings": list(_findings(run)),
        "watch: errors": [*(str(x) for each in run.problems for x in each.failures), *run.errors],
        "watch: required": [x.message for each in run.unmet for x in each.failures],
        "watch: goldens": [*changes, *run.news.lines, *run.news.errors],
        "watch: notes": _cut(
            [f"{x['function']}: {x['text']}" for x in run.summary()["notes"]],
            None if whole else _SHOWN,
        ),
        "watch: not checked": list(_not_checked(run, whole)),
        "watch": [
            *summary_lines(run.summary(), whole),
            *filter(None, [run.baseline_news]),
            _verdict(run),
        ],
    }
    return ((title, lines) for title, lines in parts.items() if lines)


def _causes(run: WatchedRun) -> list[list[tuple[GraphRecord, Sequence[Failure]]]]:
    """The graphs that go wrong alike, each with the failures of that cause."""
    causes: dict[Hashable, list[tuple[GraphRecord, Sequence[Failure]]]] = {}
    for record in run.records:
        by_cause: dict[Hashable, list[Failure]] = {}
        for failure in record.failures:
            by_cause.setdefault(_cause(record, failure), []).append(failure)
        for key, failures in by_cause.items():
            causes.setdefault(key, []).append((record, failures))
    return list(causes.values())


def _cause(record: GraphRecord, failure: Failure) -> Hashable:
    first, blame = failure.findings[0], failure.blame
    if failure.kind == "contract":
        return tuple((each.op, each.code, each.subject) for each in failure.findings)
    if blame and (blame.looks_like or blame.culprit):  # One bug or pass, whichever graph it meets.
        return blame.stage, blame.culprit, *blame.looks_like
    return record.case, blame and blame.stage, first.observed * (first.code == "guards")


def _findings(run: WatchedRun) -> Iterator[str]:
    for (record, failures), *others in _causes(run):
        yield from "\n".join(map(str, failures)).splitlines()
        if where := _where(record):
            yield f"seen in {where}"
        if others:
            names = [*dict.fromkeys(f"{x.case} {_where(x)}".strip() for x, _ in others)]
            listed = "; ".join(names[:_SHOWN]) + ("; ..." if len(names) > _SHOWN else "")
            yield f"The same in {count(len(others), 'more graph')}: {listed}"
        yield ""


def _where(record: GraphRecord) -> str:
    return ", ".join(filter(None, [record.test, record.process]))


def _not_checked(run: WatchedRun, whole: bool) -> Iterator[str]:
    for code, title in CAUSES.items():
        said = [f"  {at}: {x}" if at else f"  {x}" for at, x in run.unchecked if x.code == code]
        if said:
            yield f"{title}:"
            yield from _cut(said, None if whole else 2)


def _cut(lines: list[str], most: int | None) -> list[str]:
    rest = lines[most:] if most else []
    return [*lines[:most], *([f"  and {len(rest)} more; -v lists them"] if rest else [])]


def summary_lines(summary: Mapping[str, Any], whole: bool = True) -> Iterator[str]:
    graphs, calls, most = summary["graphs"], summary["calls"], None if whole else _SHOWN
    checked, backward = summary["calls_checked"], summary["backward_passes_checked"]
    with_gradients = f" ({backward} with gradients)" if backward else ""
    yield (
        f"{count(graphs, 'graph')}: {summary['graphs_checked']} checked, "
        f"{graphs - summary['graphs_checked']} not. {count(calls, 'call')}: {checked} checked"
        f"{with_gradients}, {calls - checked} not."
    )
    for title, is_checked in (("Checked, largest first:", True), ("Not checked:", False)):
        if rows := [each for each in summary["functions"] if each["checked"] == is_checked]:
            yield title
            yield from _cut(list(map(row_line, rows)), most)
    if checked:
        yield from _tracing_lines(summary, most)
    if (coverage := Coverage(**summary["checkpoints"])).checkpoints:
        yield str(coverage)
    if uncopied := summary["uncopied_bytes"]:
        yield (
            f"{uncopied / MIB:,.0f} MiB of weights and caches were not compared whole, so a stray "
            "write to them would not show. A case would show it."
        )
    breaks, recompiles = summary["graph_breaks"], summary["recompiles"]
    yield count(len(breaks), "graph break") + (":" if breaks else ".")
    yield from _cut([f"  {each['place']}: {each['reason']}" for each in breaks], most)
    yield count(sum(each["times"] for each in recompiles), "recompile") + (
        ":" if recompiles else "."
    )
    yield from _cut([f"  {each['function']}: {each['reason']}" for each in recompiles], most)
    if summary["copies"]:
        yield "The largest copies around mutating ops:"
    for each in summary["copies"]:
        yield f"  {each['bytes']:,} bytes for {each['argument']}, in {each['function']}"
    if accepted := summary["accepted"]:
        yield f"The baseline accepts {count(len(accepted), 'finding')}:"
        yield from _cut([f"  {each}" for each in accepted], most)
    if gone := summary["no_longer_found"]:
        yield "These entries of the baseline no longer show in this run:"
        yield from (f"  {each}" for each in gone)


def _tracing_lines(summary: Mapping[str, Any], most: int | None) -> Iterator[str]:
    checked, held = summary["calls_checked"], summary["calls_held_against_python"]
    reasons = [f"  {x['function']}: {x['text']}" for x in summary["tracing_not_checked"]]
    start = f"Tracing was checked in {held} of {count(checked, 'checked call')}"
    start = f"{start}, against the Python function." if held else "Tracing was not checked."
    yield start + " These could not run again:" * bool(reasons)
    yield from _cut(reasons, most)


def _verdict(run: WatchedRun) -> str:
    short = f"The run was cut short: {run.cut_short}." if run.cut_short else ""
    if causes := _causes(run):
        return f"{short} {count(len(causes), 'finding')}.".strip()
    if run.problems:
        return "The watch itself has failed. That is no pass."
    if not run.graphs:
        return "Nothing was compiled with torch.compile, so nothing was checked. That is no pass."
    if not any(each.checked for each in run.records):
        return f"{short} No call was checked. That is no pass.".strip()
    if short:
        return f"{short} There was no finding until then, which is no pass."
    if run.unmet:
        return "A function that is required was not checked. That is no pass."
    fails = ", but the run fails." if run.failed else "."
    rows = run.summary()["functions"]
    checked, others = ([x for x in rows if x["checked"] == each] for each in (True, False))
    share = sum(each["share_of_ops"] for each in others)
    size = f", with {percent(share)} of all ops" if all(each["ops"] for each in others) else ""
    left_out = f"Not checked: {_names(others, checked)}{size}. " if others else ""
    if run.accepted:
        return f"{left_out}No new finding, and {len(run.accepted)} accepted{fails}"
    if others:
        return f"{left_out}The checked calls of {_names(checked)} did what eager does{fails}"
    return f"The checked calls did what eager does, in {_names(checked)}{fails}"


def _names(rows: Sequence[Mapping[str, Any]], others: Sequence[Mapping[str, Any]] = ()) -> str:
    """A function that is among the `others` too is named as a part."""
    split = {each["function"] for each in others if "<lambda>" not in each["name"]}
    names = ("a part of " * (each["function"] in split) + each["name"] for each in rows)
    first, *rest = dict.fromkeys(names)
    return " and ".join([first, *([count(len(rest), "more function")] if rest[1:] else rest)])

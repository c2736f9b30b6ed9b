"""Renders the data of `--harness-report` for a pull request or a CI job's summary."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from harness.graphs.diff.rows import side_by_side, unified
from harness.model.report import VARIANTS_HEADING, count
from harness.model.unchecked import CAUSES
from harness.reporting.data import edit_places, torch_faults
from harness.reporting.watch_lines import summary_lines

_Data = Mapping[str, Any]

_MOST_BYTES = 60_000  # GitHub takes 65,536 characters in a comment, and more in a job's summary.
_LINES, _COLUMNS, _CASES, _SENTENCES = 30, 200, 10, 3


def render(data: _Data) -> str:
    start, end = (
        "\n".join(_heading(data)),
        "\n".join([*_watch(data), *_torch_faults(data), *_gaps(data)]),
    )
    room, parts = _MOST_BYTES - _size(start + end), list[str]()
    cells = {(cell["case"], cell["mode"]): cell for cell in data["cells"]}
    for number, group in enumerate(data["groups"], 1):
        text = "\n".join(_group(number, group, cells, data))
        if (room := room - _size(text)) < 0:
            rest = count(len(data["groups"]) - len(parts), "lesser cause")
            parts.append(f"{rest} did not fit. `--harness-report=report.html` has all.\n")
            break
        parts.append(text)
    return "\n".join([start, *parts, end])


def _heading(data: _Data) -> Iterator[str]:
    status = {0: "passed", 2: "was interrupted"}.get(data["exit_status"], "failed")
    yield f"## torch-op-harness: the {'update' if data['update'] else 'run'} {status}\n"
    outcomes = Counter(cell["outcome"] for cell in data["cells"]).most_common()
    where = f" on {_span(', '.join(data['devices']))}, torch {_span(', '.join(data['torch']))}"
    listed = ", ".join(f"{number} {outcome}" for outcome, number in outcomes)
    cells = count(len(data["cells"]), "cell")
    if data["torch"]:
        cells += where
    yield f"{cells}: {listed}.\n" if listed else f"{cells}.\n"
    if data["exit_status"] and not data["groups"]:
        yield "The cause is outside these cells; see the run's output.\n"


def _group(number: int, group: _Data, cells: Mapping[Any, _Data], data: _Data) -> Iterator[str]:
    example, cases = group["example"], sorted({each["case"] for each in group["members"]})
    cell = cells[example["case"], example["mode"]]
    yield f"### {number}. {group['severity']}: {_title(group['title'])}\n"
    what = count(len(group["members"]), "cell" if example["diff"] is None else "graph")
    more = f" and {len(cases) - _CASES} more" if len(cases) > _CASES else ""
    yield f"{what} in {', '.join(map(_span, cases[:_CASES]))}{more}.\n"
    if group["also"]:
        yield f"Also: {_title('; '.join(group['also']))}\n"
    yield f"For example, {_span(example['case'])} in {_span(example['mode'])}:\n"
    if example["diff"] is None:
        said = [f"[{each['kind']}] {each['message']}" for each in cell["failures"]]
        yield _block("text", "\n".join(said or [cell["reason"]]).splitlines())
    else:
        change = data["diffs"][example["diff"]]
        if places := dict.fromkeys(line for _, lines in edit_places(change, 3) for line in lines):
            yield _block("text", list(places)[:_CASES])
        yield _block("diff", list(unified(side_by_side(change["before"], change["after"]))))
    if cell["rerun"]:
        yield _block("sh", [cell["rerun"]], columns=2000)


def _watch(data: _Data) -> Iterator[str]:
    if "watch" in data:
        yield "### Watched\n"
        yield _block("text", list(summary_lines(data["watch"], whole=False)))


def _torch_faults(data: _Data) -> Iterator[str]:
    if cells := list(torch_faults(data)):
        yield f"### {VARIANTS_HEADING}\n"
        for cell in cells[:_CASES]:
            yield f"- {_span(cell['case'])}: {_span(cell['torch_faults'][0]['message'])}"
        yield f"- and {len(cells) - _CASES} more\n" if len(cells) > _CASES else ""


def _gaps(data: _Data) -> Iterator[str]:
    if data["unchecked"]:
        yield "### Not checked\n"
        for code, number in data["unchecked"].items():
            yield f"- {CAUSES[code]}: {count(number, 'cell')}"
            entries = (x for cell in data["cells"] for x in cell["unchecked"] if x["code"] == code)
            sentences = list(dict.fromkeys(each["sentence"] for each in entries))
            yield from (f"  - {_span(each)}" for each in sentences[:_SENTENCES])
            if rest := sentences[_SENTENCES:]:
                yield f"  - and {len(rest)} more"
        yield ""


def _title(text: str) -> str:
    """All of it is code, so the marks around its own code would show."""
    return _span(text.replace("`", ""))


def _span(text: str) -> str:
    """The text as code, the one place where GitHub reads no markup, mention or link."""
    line = _cut(" ".join(text.split()), _COLUMNS)
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}"


def _block(language: str, lines: list[str], columns: int = _COLUMNS) -> str:
    shown = [_cut(line, columns) for line in lines[:_LINES]]
    if len(lines) > _LINES:
        shown.append(f"({len(lines) - _LINES} more lines)")
    fence = _fence("\n".join(shown), 3)
    return "\n".join([fence + language, *shown, fence, ""])


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _cut(line: str, columns: int) -> str:
    return line if len(line) <= columns else line[: columns - 3] + "..."


def _size(text: str) -> int:
    return len(text.encode(errors="backslashreplace")) + 1

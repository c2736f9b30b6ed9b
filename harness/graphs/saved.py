"""Finds the graphs in a log that someone saved, among prefixes and other output."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from harness import limits
from harness.graphs.parse import strip_colour

_START = "TRACED GRAPH"
_TITLE = re.compile(r"\s*===== (.+?) =====")
_TITLES = {"Forward graph": "aot", "Backward graph": "aot_backward", "AFTER POST GRAD": "post_grad"}
_ARTIFACT = re.compile(
    r"\[__(?P<name>\w+)\] ?"  # As torch prints it.
    r"|\.__(?P<logger>\w*graph\w*)(?:[:\] -]+\[?(?:DEBUG|INFO)\]?)?\]?(?::| -)? ?"  # Or by logger.
)
_OWN_PREFIX = re.compile(r"\b[VDIWEC]\d{4} [\d:.]+ (?P<pid>\d+) \S+:\d+\] ")
_COMPILE_ID = re.compile(r"\[(!?[\d/]+/\d+)(?:_\d+)?\]")
# What launchers, containers and CI put before a line.
_WRAPPING = re.compile(
    r"(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(?:Z|[+-]\d\d:?\d\d)?\]? ?(?:std(?:out|err) [FP] )?"
    r"|\[\d\d:\d\d:\d\d[\d.]*\] ?|\[(?:rank|default) ?\d+\]:?|\[\d+,\d+\]<std\w+>:"
    r"|\([^()]*pid=\d+[^()]*\) ?|[\w.-]+ +\| | *\d+: )*"
)
_RANKS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"rank[ =_]?(\d+)", r"[_ ]TP(\d+)", r"\[default(\d+)\]", r"^ *(\d+): ")
]
_PID = re.compile(r"pid=(\d+)")
_CODE = re.compile(r"\s*class \S+\(torch\.nn\.Module\):|    ")


class LogTooLargeError(ValueError):
    pass


@dataclass
class SavedGraph:
    line: int
    rank: int | None
    compile_id: str
    stage: str = ""  # Empty until its title has been read.
    lines: list[str] = field(default_factory=list)
    size: int = 0
    is_last: bool = False  # Whether the log ends before anything shows that the graph has.

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def saved_graphs(lines: Iterable[str]) -> Iterator[SavedGraph]:
    """The AOT and post-grad graphs. The lines of several processes may alternate."""
    reading: dict[tuple[int | None, str], tuple[SavedGraph, str]] = {}
    for number, raw in enumerate(lines, 1):
        prefix, artifact, text = _split(strip_colour(raw).rstrip())
        rank, process = _source(prefix)
        key = rank, process
        if key not in reading and not artifact:
            # A formatter of the user's own marks only a record's first line.
            key = next((each for each in reversed(reading) if rank in (None, each[0])), key)
        if text.endswith(_START) and not text.startswith("    "):
            if key in reading:
                yield from _wanted(reading.pop(key)[0])
            rank, process = _source(prefix if artifact else raw)
            found = _COMPILE_ID.search(prefix)
            graph = SavedGraph(number, rank, found[1] if found else "")
            if (rank, process) in reading:
                yield from _wanted(reading.pop((rank, process))[0])
            reading[rank, process] = graph, artifact
        elif key in reading:
            graph, marked = reading[key]
            if not graph.stage and (title := _TITLE.match(text)):
                names = (stage for name, stage in _TITLES.items() if title[1].startswith(name))
                graph.stage = next(names, "other")
                reading[key] = graph, artifact  # The second line shows how all others are marked.
            elif artifact == marked and _belongs(graph, text, bool(marked)):
                _add(graph, text)
            elif artifact == marked and marked and text and graph.lines:
                yield from _wanted(reading.pop(key)[0])
    for graph, _ in reading.values():
        graph.is_last = True
        yield from _wanted(graph)


def _wanted(graph: SavedGraph) -> Iterator[SavedGraph]:
    if graph.stage != "other":
        yield graph


def _split(line: str) -> tuple[str, str, str]:
    """The prefix, the artifact that it names, and the rest."""
    if found := _ARTIFACT.search(line, 0, 600):
        return line[: found.end()], found["name"] or found["logger"], line[found.end() :]
    wrapping = _WRAPPING.match(line)
    assert wrapping
    return wrapping[0], "", line[wrapping.end() :]


def _source(prefix: str) -> tuple[int | None, str]:
    ranks = (pattern.search(prefix) for pattern in _RANKS)
    rank = next((int(found[1]) for found in ranks if found), None)
    process = _OWN_PREFIX.search(prefix) or _PID.search(prefix)
    return rank, process[1] if process else ""


def _belongs(graph: SavedGraph, text: str, is_marked: bool) -> bool:
    if not graph.lines:
        return "(torch.nn.Module):" in text
    if is_marked or not _CODE.match(text):
        return text.startswith(" ")
    # With no mark, other output may be indented too, as a traceback is.
    indent, last = len(text) - len(text.lstrip()), graph.lines[-1].lstrip()
    if last.startswith("return"):
        return bool(re.match(r"\s+class \S+\(torch\.nn\.Module\):", text))
    return indent >= 8 or text.lstrip().startswith("def forward(")


def _add(graph: SavedGraph, text: str) -> None:
    if graph.stage == "other" or text.lstrip().startswith("#"):
        return
    graph.size += len(text)
    if graph.size > limits.GRAPH_BYTES:
        raise LogTooLargeError(
            f"the graph on line {graph.line} is larger than the limit of "
            f"{limits.in_mib(limits.GRAPH_BYTES)}"
        )
    graph.lines.append(text)

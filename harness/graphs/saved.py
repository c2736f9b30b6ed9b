"""Finds the graphs in a log that someone saved, among prefixes and other output."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.graphs.parse import SOURCE_COMMENT, strip_colour
from harness.model import limits

_TITLE = re.compile(r"\s*===== (.+?) =====")
_TITLES = {"Forward graph": "aot", "Backward graph": "aot_backward", "AFTER POST GRAD": "post_grad"}
_WANTED = ("", "aot_graphs", "post_grad_graphs")
# As torch prints an artifact's name, or as the end of its logger's.
_ARTIFACT = re.compile(
    r"\[__(\w*[^\W_])\] ?|\.__(\w*graph\w*)(?:[:\] -]+\[?(?:DEBUG|INFO)\]?)?\]?(?::| -)? ?"
)
_WANTED_ARTIFACT = re.compile(r"\[__(aot_graphs|post_grad_graphs)\] ?")
_OWN_PREFIX = re.compile(r"(?:\[rank\d+\]:)?[VDIWEC]\d{4} \d\d:[\d:.]+ +(\d+) \S+:\d+\] ")
_COMPILE_ID = re.compile(r"\[(!?[\d/]+/\d+)(?:_\d+)?\]")
# What launchers, containers and CI put before a line, and what Ray puts after one.
_WRAPPING = re.compile(
    r"(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(?:Z|[+-]\d\d:?\d\d)?\]? ?(?:std(?:out|err) [FP] )?"
    r"|\[\d\d:\d\d:\d\d[\d.]*\] ?|\[(?:rank|default) ?\d+\]:?|\[\d+,\d+\]<std\w+>:"
    r"|\([^()]*pid=\d+[^()]*\) ?|[\w.-]+ +\| | *\d+: )*"
)
_REPEATED = re.compile(r" \[repeated \d+x across cluster\](?: \(Ray [^)]*\))?")
_RANKS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"rank[ =_]?(\d+)", r"[_ ]TP(\d+)", r"\[default(\d+)\]", r"^ *(\d+): ")
]
_PID = re.compile(r"pid=(\d+)")
_CLASS = re.compile(r"(\s*)(?:\S.* )?class \S+\(torch\.nn\.Module\):")
_STATEMENT = re.compile(r" {8,}(?:return\b|\w+(?:: .*?)? = )")
# The start of a graph's line, after other output that did not end its own.
_LATE_START = re.compile(
    r'(?<=\S) {4,}(?=def forward\(self\b|return [(\[]|\w+: "[^"]*" = |\w+ = (?:torch|self)\.'
    r"|\w+ = .*;  \w+ = )"
)
_CODE = re.compile(r"torch\.ops\.\w+\.\w+|;  \w+ = (?:\w+ = )*None")
_QUOTED = re.compile(r" {2,6}\S")
_TRACEBACK_OR_BAR = re.compile(r" {0,7}(?! |def forward\()")

CUT_SHORT = "is cut short"


class UnreadableLogError(ValueError):
    pass


@dataclass
class SavedGraph:
    line: int
    rank: int | None = None
    compile_id: str = ""
    stage: str = ""
    is_marked: bool = False  # Whether each of its lines names its artifact.
    is_delimited: bool = False  # Whether the log itself says where it ends.
    damage: str = ""
    lines: list[str] = field(default_factory=list)
    size: int = 0
    indent: int = 4  # Of the `def` that is being read.

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    @property
    def has_returned(self) -> bool:
        return bool(self.lines) and self.lines[-1].lstrip().startswith("return")

    @property
    def is_open(self) -> bool:
        return bool(self.lines) and not self.has_returned

    def add(self, text: str) -> None:
        if text.lstrip().startswith("#") and not SOURCE_COMMENT.fullmatch(text):
            return
        if text.lstrip().startswith("class ") and self.lines:
            self.indent = len(text) - len(text.lstrip()) + 4
        self.size += len(text)
        if self.size > limits.GRAPH_BYTES:
            limit = limits.larger_than(limits.GRAPH_BYTES)
            raise UnreadableLogError(f"the graph on line {self.line} is {limit}")
        self.lines.append(text)


class _Line(NamedTuple):
    number: int
    prefix: str
    artifact: str
    text: str
    is_whole: bool  # False if another process's line begins inside it.

    @property
    def source(self) -> tuple[int | None, str]:
        ranks = (pattern.search(self.prefix) for pattern in _RANKS)
        process = _OWN_PREFIX.search(self.prefix) or _PID.search(self.prefix)
        return next((int(each[1]) for each in ranks if each), None), process[1] if process else ""


def saved_graphs(lines: Iterable[tuple[int, str]]) -> list[SavedGraph]:
    """The AOT and post-grad graphs, and their wrecks. Several processes' lines may alternate."""
    graphs: list[SavedGraph] = []
    reading: dict[tuple[int | None, str], SavedGraph] = {}
    announced = 0  # A graph begins at its title, since its first line may follow other output.
    for line in _split(lines):
        graph = reading.get(source := line.source)
        if graph and graph.is_marked != bool(line.artifact):
            graph = None
        line = _after_other_output(graph, line) if graph else line
        if line.text.endswith("TRACED GRAPH") and (line.artifact or line.text == "TRACED GRAPH"):
            announced = line.number
        elif title := _TITLE.match(line.text):
            stage = next((each for name, each in _TITLES.items() if title[1].startswith(name)), "")
            if stage or announced:
                found = _COMPILE_ID.search(line.prefix)
                graph = SavedGraph(line.number, source[0], found[1] if found else "", stage)
                graph.is_marked, reading[source], announced = bool(line.artifact), graph, 0
                if stage:
                    graphs.append(graph)
        elif graph and _belongs(graph, line.text):
            _add(graph, line)
        elif _is_stray(line, is_first=not reading) and not (graph and graph.damage):
            graph = SavedGraph(line.number, source[0], damage="has lost its beginning")
            graph.is_marked, reading[source] = bool(line.artifact), graph
            graphs.append(graph)
        elif graph and not graph.is_marked and _CLASS.match(line.text):
            reading[source] = SavedGraph(line.number)  # Of another kind, whose title is unknown.
        elif _is_code(line):
            # Other output may look like a prefix, so a line of no known source may be anyone's.
            for each in [graph] if graph else reading.values():
                if each.is_open and each.is_marked == bool(line.artifact) and not each.damage:
                    each.damage = f"has a statement on line {line.number} that cannot be read"
    return graphs + ([SavedGraph(announced, damage=CUT_SHORT)] if announced else [])


def _split(lines: Iterable[tuple[int, str]]) -> Iterator[_Line]:
    for number, raw in lines:
        whole = _REPEATED.sub("", strip_colour(raw).rstrip())
        # Processes that share a pipe cut into each other's lines.
        cuts = [0, *[each.start() for each in _OWN_PREFIX.finditer(whole)][1:], None]
        for start, stop in itertools.pairwise(cuts):
            piece = whole[start:stop]
            prefix = piece[:600].partition(" " * 8)[0]  # A statement may hold any text.
            found = _WANTED_ARTIFACT.search(piece) or _ARTIFACT.search(prefix)
            found = found or _WRAPPING.match(piece)
            assert found
            artifact = next(filter(None, found.groups()), "")
            if artifact in _WANTED:
                yield _Line(number, piece[: found.end()], artifact, piece[found.end() :], not stop)


def _after_other_output(graph: SavedGraph, line: _Line) -> _Line:
    """The graph's own part of a line, if other output stands before it."""
    is_own = _STATEMENT.match(line.text) or SOURCE_COMMENT.fullmatch(line.text)
    if is_own or not graph.is_open or not (start := _LATE_START.search(line.text)):
        return line
    rest = line.text[start.end() :]
    return line._replace(text=" " * (graph.indent + 4 * (not rest.startswith("def "))) + rest)


def _add(graph: SavedGraph, line: _Line) -> None:
    if line.is_whole or not line.text.lstrip().startswith("#"):
        graph.add(line.text)
        if not line.is_whole:
            graph.damage = f"has another process's output inside line {line.number}"


def _is_code(line: _Line) -> bool:
    """A traceback, too, quotes code, but with an indentation of its own."""
    return bool(_CODE.search(line.text)) and not _QUOTED.match(line.text)


def _belongs(graph: SavedGraph, text: str) -> bool:
    if found := _CLASS.match(text):
        return not graph.lines or len(found[1]) >= 4
    if not graph.lines or graph.has_returned:
        return False
    return text.startswith(" ") if graph.is_marked else not _TRACEBACK_OR_BAR.match(text)


def _is_stray(line: _Line, is_first: bool) -> bool:
    """A statement of a graph whose title is gone, as after `tail`."""
    is_ours = line.artifact or (is_first and "torch.ops.aten" in line.text)
    return bool(is_ours and _STATEMENT.match(line.text))

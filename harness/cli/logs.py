"""Reads a saved log into canonical graphs."""

import ast
import functools
import re
import zlib
from dataclasses import dataclass, field

from harness.cli.log_files import files_of, numbered_lines
from harness.graphs.canonical import Numbered, of_saved_log
from harness.graphs.notes import Place
from harness.graphs.parse import Graph, UnreadableGraphError, parse_graph
from harness.graphs.saved import CUT_SHORT, SavedGraph, UnreadableLogError, saved_graphs
from harness.graphs.traces import outside_records

_SUBGRAPH = re.compile(r"graph|^sdpa_|_body")
_ON_GPU = re.compile(r"\](cuda|xpu|mps|hpu|npu):\d")


class LogError(Exception):
    """A log cannot be read. The message names it and the cause."""


@dataclass(frozen=True, eq=False)
class LoggedGraph:
    stage: str
    rank: int | None
    where: str  # Its file and line.
    compile_id: str
    text: str  # Empty if it could not be read.
    places: tuple[Place | None, ...]


@dataclass
class Log:
    name: str
    device: str
    graphs: list[LoggedGraph] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_log(name: str) -> Log:
    found = _find_graphs(name)
    gpus = filter(None, (_ON_GPU.search(each.text) for _, each in found))
    log = Log(name, next((gpu[1] for gpu in gpus), "cpu"))
    for file, saved in found:
        text, places = _canonical_or_problem(file, saved, log)
        where = f"{file}:{saved.line}"
        log.graphs.append(
            LoggedGraph(saved.stage, saved.rank, where, saved.compile_id, text, tuple(places))
        )
    if not any(graph.text for graph in log.graphs):
        advice = (
            f"{name}: no whole graph was found. Save the standard error of a run with "
            "TORCH_LOGS=post_grad_graphs or aot_graphs, or set TORCH_TRACE to a folder. Set "
            "TORCHINDUCTOR_FX_GRAPH_CACHE=0 TORCHINDUCTOR_AUTOGRAD_CACHE=0 too, since a cache hit "
            "logs nothing."
        )
        raise LogError("\n".join([*log.problems, advice]))
    return log


def _find_graphs(name: str) -> list[tuple[str, SavedGraph]]:
    found, file = [], name
    try:
        for file in files_of(name):
            traced: list[SavedGraph] = []
            logged = saved_graphs(outside_records(numbered_lines(file), traced))
            found += [(file, each) for each in (*traced, *logged)]
    except (OSError, EOFError, zlib.error, UnreadableLogError) as error:
        raise LogError(f"{file}: {getattr(error, 'strerror', None) or error}") from None
    return found


def _canonical_or_problem(file: str, saved: SavedGraph, log: Log) -> Numbered:
    cause = saved.damage or CUT_SHORT
    has_ended = saved.has_returned or (saved.is_delimited and saved.lines)
    try:
        if has_ended and not saved.damage and (whole := _canonical(saved.text, log.device)):
            return whole
    except UnreadableGraphError as error:
        if error.line != saved.lines[-1].strip():
            cause = f"cannot be read ({error})"
    what = f"{saved.stage} graph".strip()
    log.problems.append(f"{file}: the {what} on line {saved.line} {cause}; it is not compared.")
    return Numbered("", [])


@functools.lru_cache(maxsize=16)  # Ranks log the same graphs.
def _canonical(text: str, device: str) -> Numbered | None:
    graph = parse_graph(text)
    is_whole = all(map(_is_whole, graph.walk()))
    return of_saved_log(graph, device) if is_whole else None


def _is_whole(graph: Graph) -> bool:
    """Whether the graph was not cut just after `return`, or before its subgraphs."""
    handed_on = {
        each.id
        for node in graph.nodes
        if node.target.startswith("higher_order.")
        for each in node.args
        if isinstance(each, ast.Name)
    }
    needed = {
        node.value.attr
        for node in graph.nodes
        if node.name in handed_on and not node.type and isinstance(node.value, ast.Attribute)
    }
    is_bare = isinstance(graph.result, ast.Constant) and graph.result.value is None
    return not is_bare and not set(filter(_SUBGRAPH.search, needed)) - set(graph.subgraphs)

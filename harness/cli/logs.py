"""Reads a saved log into canonical graphs."""

import ast
import functools
import io
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.graphs.canonical import canonical
from harness.graphs.parse import Graph, UnreadableGraphError, parse_graph
from harness.graphs.saved import CUT_SHORT, LogTooLargeError, SavedGraph, saved_graphs
from harness.model import limits

_SUBGRAPH = re.compile(r"graph|^sdpa_|_body")
_ON_GPU = re.compile(r"\](cuda|xpu|mps|hpu|npu):\d")


class LogError(Exception):
    """A log cannot be read. The message names it and the cause."""


@dataclass(frozen=True)
class LoggedGraph:
    stage: str
    rank: int | None
    line: int
    compile_id: str
    text: str  # Empty if it could not be read.


@dataclass
class Log:
    name: str
    device: str
    graphs: list[LoggedGraph] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_log(name: str) -> Log:
    try:
        found = saved_graphs(_lines(name))
    except OSError as error:
        raise LogError(f"{name}: {error.strerror}") from None
    except LogTooLargeError as error:
        raise LogError(f"{name}: {error}") from None
    gpus = filter(None, (_ON_GPU.search(each.text) for each in found))
    log = Log(name, next((gpu[1] for gpu in gpus), "cpu"))
    for saved in found:
        text = _canonical_or_problem(saved, log)
        log.graphs.append(LoggedGraph(saved.stage, saved.rank, saved.line, saved.compile_id, text))
    if not any(graph.text for graph in log.graphs):
        advice = (
            f"{name}: no whole graph was found. Save the standard error of a run with "
            "TORCH_LOGS=post_grad_graphs or aot_graphs, and TORCHINDUCTOR_FX_GRAPH_CACHE=0 "
            "TORCHINDUCTOR_AUTOGRAD_CACHE=0, since a cache hit logs nothing."
        )
        raise LogError("\n".join([*log.problems, advice]))
    return log


def _lines(name: str) -> Iterator[str]:
    too_large = LogTooLargeError(f"it is {limits.larger_than(limits.LOG_BYTES)}")
    if name != "-" and Path(name).stat().st_size > limits.LOG_BYTES:
        raise too_large
    with open(sys.stdin.fileno() if name == "-" else name, "rb") as file:  # noqa: PTH123
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")
        total = 0  # A pipe has no size to ask for.
        while line := text.readline(limits.GRAPH_BYTES + 1024):
            if (total := total + len(line)) > limits.LOG_BYTES:
                raise too_large
            yield line


def _canonical_or_problem(saved: SavedGraph, log: Log) -> str:
    cause = saved.damage or CUT_SHORT
    try:
        if saved.has_returned and not saved.damage and (text := _canonical(saved.text, log.device)):
            return text
    except UnreadableGraphError as error:
        if error.line != saved.lines[-1].strip():
            cause = f"cannot be read ({error})"
    what = f"{saved.stage} graph".strip()
    log.problems.append(f"{log.name}: the {what} on line {saved.line} {cause}; it is not compared.")
    return ""


@functools.lru_cache(maxsize=16)  # Ranks log the same graphs.
def _canonical(text: str, device: str) -> str:
    graph = parse_graph(text)
    is_whole = all(map(_is_whole, graph.walk()))
    return canonical(graph, "graph", device=device, sizes_in_order=True) if is_whole else ""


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

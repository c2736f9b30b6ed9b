"""Reads a saved log into canonical graphs."""

from __future__ import annotations

import ast
import functools
import io
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness import limits
from harness.goldens.files import encoding_of
from harness.graphs.canonical import canonical
from harness.graphs.parse import Graph, UnreadableGraphError, parse_graph
from harness.graphs.saved import LogTooLargeError, SavedGraph, saved_graphs

_ON_GPU = re.compile(r"\](cuda|xpu|mps|hpu|npu):\d")


class LogError(Exception):
    """The message names the log and the cause."""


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
    graphs: list[LoggedGraph] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)


def read_log(name: str) -> Log:
    log = Log(name)
    try:
        for saved in saved_graphs(_lines(name)):
            text = _canonical_or_problem(saved, log)
            log.graphs.append(
                LoggedGraph(saved.stage, saved.rank, saved.line, saved.compile_id, text)
            )
    except OSError as error:
        raise LogError(f"{name}: {error.strerror}") from None
    except LogTooLargeError as error:
        raise LogError(f"{name}: {error}") from None
    if not any(graph.text for graph in log.graphs):
        advice = (
            f"{name}: no whole graph was found. Save the standard error of a run with "
            "TORCH_LOGS=post_grad_graphs or aot_graphs, and TORCHINDUCTOR_FX_GRAPH_CACHE=0 "
            "TORCHINDUCTOR_AUTOGRAD_CACHE=0, since a cache hit logs nothing."
        )
        raise LogError("\n".join([*log.problems, advice]))
    log.graphs.sort(key=lambda graph: graph.line)
    return log


def _lines(name: str) -> Iterator[str]:
    too_large = LogTooLargeError(
        f"it is larger than the limit of {limits.in_mib(limits.LOG_BYTES)}"
    )
    if name != "-" and Path(name).stat().st_size > limits.LOG_BYTES:
        raise too_large
    with open(sys.stdin.fileno() if name == "-" else name, "rb") as file:  # noqa: PTH123
        text = io.TextIOWrapper(file, encoding_of(file.peek(64)[:64]), errors="replace")
        total = 0  # A pipe has no size to ask for.
        while line := text.readline(limits.GRAPH_BYTES + 1024):
            if (total := total + len(line)) > limits.LOG_BYTES:
                raise too_large
            yield line


def _canonical_or_problem(saved: SavedGraph, log: Log) -> str:
    gpu = _ON_GPU.search(saved.text)
    device = gpu[1] if gpu else "cpu"
    ends_well = bool(saved.lines) and saved.lines[-1].lstrip().startswith("return")
    try:
        if ends_well and (text := _canonical(saved.text, device)):
            log.devices.add(device)
            return text
        cause = "is cut short"
    except UnreadableGraphError as error:
        is_cut = saved.is_last and saved.lines[-1].strip()[:60] in str(error)
        cause = "is cut short" if is_cut else f"cannot be read ({error})"
    what = f"{saved.stage} graph".strip()
    log.problems.append(f"{log.name}: the {what} on line {saved.line} {cause}; it is not compared.")
    return ""


@functools.lru_cache(maxsize=16)  # Ranks log the same graphs.
def _canonical(text: str, device: str) -> str:
    graph = parse_graph(text)
    return canonical(graph, "graph", device=device) if all(map(_is_whole, graph.walk())) else ""


def _is_whole(graph: Graph) -> bool:
    """A cut may fall just after `return`, or between a graph and its subgraphs."""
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
    return not is_bare and not {name for name in needed if "graph" in name} - set(graph.subgraphs)

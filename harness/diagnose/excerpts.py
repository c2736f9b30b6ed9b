"""The few lines of a graph that bear on a failure."""

import difflib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.graphs.canonical import GraphSignature, numbered, statements_under_own_names
from harness.graphs.compilation import Compilation
from harness.graphs.diff.statements import DEF, RETURN, read_statements
from harness.graphs.parse import Graph, UnreadableGraphError, parse_graph
from harness.graphs.placeholders import name_inputs
from harness.model.stages import BACKWARD_STAGES

_SHOWN = 14
_TITLES = {
    "dynamo": "The traced graph",
    "rewritten": "What the backend made of it",
    "export": "The exported graph",
    "aot": "The AOT graph",
    "post_grad": "The final graph",
    "aot_backward": "The AOT backward graph",
    "post_grad_backward": "The final backward graph",
}
# Writes, and the views that depend on where a tensor lies.
_TELLING = re.compile(r"as_strided|_scatter$|_$")


@dataclass
class Excerpts:
    compilations: Sequence[Compilation]
    argument_order: Sequence[str]
    with_backward: bool

    def of_stage(self, stage: str) -> list[str]:
        backward = self._lines(f"{stage}_backward") if self.with_backward else []
        return self._lines(stage) + backward

    def _lines(self, stage: str) -> list[str]:
        """The telling lines of the last compile: it failed, or the last call ran it."""
        try:
            graphs = self.compilations[-1].graphs(stage) if self.compilations else []
            if not graphs:
                return []
            is_forward, traced = stage not in BACKWARD_STAGES, self.compilations[-1].traced(stage)
            signature = GraphSignature("graph", "cpu", self.argument_order, traced, is_forward)
            # Format 2 uses a name again, which would mislead where lines are left out.
            text = numbered(graphs[-1], signature).text
        except UnreadableGraphError:
            return []
        return [f"{_TITLES[stage]}:", *_indented(_telling(text.splitlines()))]

    def of_change(self, before: Sequence[str], after: Sequence[str]) -> list[str]:
        try:
            olds, news = (
                [self._statements(parse_graph(text)) for text in texts] for texts in (before, after)
            )
        except UnreadableGraphError:
            return []
        pairs = itertools.zip_longest(olds, news, fillvalue=list[str]())
        old, new = next((pair for pair in pairs if pair[0] != pair[1]), ([], []))
        if old and not new:  # The pass raised.
            return ["The graph without it:", *_indented(_telling(old))]
        changes = list(difflib.unified_diff(old, new, n=1, lineterm=""))[3:]
        shown = ("  ..." if line.startswith("@@") else f"{line[0]} {line[1:]}" for line in changes)
        # Each side by itself, or a long one would push the other out.
        runs = (list(run) for _, run in itertools.groupby(shown, lambda line: line[0]))
        lines = [line for run in runs for line in _cut(run, _SHOWN // 2)]
        return ["Right (-) and wrong (+):", *_indented(_cut(lines, 2 * _SHOWN))] if lines else []

    def op_of(self, node_name: str) -> str:
        graphs = [graph for each in self.compilations for graph in each.graphs("post_grad")]
        nodes = (node for graph in graphs for node in graph.all_nodes())
        return next((node.op for node in nodes if node.name == node_name), "")

    @property
    def _dynamo(self) -> Graph | None:
        return self.compilations[-1].traced("dynamo") if self.compilations else None

    def _statements(self, graph: Graph) -> list[str]:
        """The statements under torch's own names, which a pass mostly leaves alone."""
        inputs = name_inputs(graph, self._dynamo, self.argument_order)
        names = {item.name: name for item, name in inputs.items()}
        return statements_under_own_names(graph, names)


def _telling(lines: list[str]) -> list[str]:
    if len(lines) <= _SHOWN:
        return lines
    kept: list[str] = []
    statements = read_statements("\n".join(lines))
    telling = {x.line for x in statements if x.is_custom or _TELLING.search(x.builtin)}
    # If nothing stands out, the last ops are those that make the results.
    telling = telling or {each.line for each in statements[-_SHOWN:]}
    telling |= {each.line for each in statements if each.callee in (DEF, RETURN)}
    for number, line in enumerate(lines):
        if number in telling:
            kept.append(line)
        elif kept[-1:] != ["    ..."]:
            kept.append("    ...")
    return _cut(kept, _SHOWN + 6)


def _cut(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"({len(lines) - most} more lines)"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]

"""The graphs that one compile of a function logged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.graphs.canonical import canonical
from harness.graphs.parse import Graph, parse_graph


@dataclass
class Compilation:
    # By stage ("dynamo", "aot", "post_grad"). A backend that partitions logs several per stage.
    logs: dict[str, list[str]] = field(default_factory=dict)
    # Whether Dynamo made size symbols. The graph shows none that the program then fixed.
    made_symbols: bool = False
    _parsed: dict[str, list[Graph]] = field(default_factory=dict, repr=False)

    def graphs(self, stage: str) -> list[Graph]:
        if stage not in self._parsed:
            self._parsed[stage] = [parse_graph(log) for log in self.logs.get(stage, [])]
        return self._parsed[stage]

    @property
    def stages(self) -> list[str]:
        """The stages worth keeping. Dynamo's graph counts only if the backend logged no other."""
        return [stage for stage in ("aot", "post_grad") if stage in self.logs] or ["dynamo"]

    @property
    def final_graphs(self) -> list[Graph]:
        return self.graphs(self.stages[-1])


def canonical_by_stage(
    compilations: Sequence[Compilation], name: str, argument_order: Sequence[str]
) -> dict[str, str]:
    """One text per stage, with the graphs of recompiles after the first."""
    texts: dict[str, list[str]] = {}
    for compilation in compilations:
        dynamo = compilation.graphs("dynamo")[0]
        for stage in compilation.stages:
            graphs = compilation.graphs(stage)
            source = dynamo if len(graphs) == 1 else None
            texts.setdefault(stage, []).extend(
                canonical(graph, name, source, argument_order) for graph in graphs
            )
    return {stage: "\n\n".join(parts) for stage, parts in texts.items()}

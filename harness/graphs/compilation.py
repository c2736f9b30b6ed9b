"""What one compile of a function logged and counted."""

import ast
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from harness.graphs.canonical import GraphSignature, canonical, numbered
from harness.graphs.notes import Place
from harness.graphs.parse import Graph, Placeholder, parse_graph
from harness.model.stages import BACKWARD_STAGES, PASS_STAGES, STAGES

FX_CACHE, AOT_CACHE = "the FX graph cache", "the AOTAutograd cache"


@dataclass(frozen=True)
class PassRun:
    """One of the user's passes, on one forward graph."""

    setting: str
    before: str
    after: str
    matches: int
    misses: list[str]  # Why its patterns match nothing more.


@dataclass(frozen=True)
class Lookup:
    """One question to one of torch's caches."""

    cache: str
    state: str  # "hit", "miss" or "bypass". For AOT_CACHE, "keyed" stands for the first two.
    reason: str = ""  # Of a bypass.
    key: str = ""
    parts: Sequence[str] = ()  # What the key is a hash of, a line for each.


@dataclass
class Compilation:
    # By stage. A backend that partitions logs several graphs per stage.
    logs: dict[str, list[str]] = field(default_factory=dict)
    # Whether Dynamo made size symbols. The graph shows none that the program then fixed.
    made_symbols: bool = False
    call: int = 0  # The call that caused it. With graph breaks, one call causes several.
    recompile_reasons: list[str] = field(default_factory=list)
    frame: int = 0  # With graph breaks, which part of the function it is.
    is_stale: bool = False  # Whether the backend edited the graph, but runs the old code.
    cuda_graph_replays: int = 0  # While it was the latest.
    counters: Counter[str] = field(default_factory=Counter)
    passes: list[PassRun] = field(default_factory=list)
    # None unless the rewritten graph itself runs. Then its submodules that were not compiled.
    raw_pieces: list[str] | None = None
    lookups: list[Lookup] = field(default_factory=list)
    is_untraced: bool = False  # AOTAutograd's cache had it.
    # Of an exported program, the user's name for each input, and which inputs are arguments.
    names: dict[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    function: str = ""  # Its name, where the compiles are of several.
    _parsed: dict[str, list[Graph]] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What a `Printout` needs of it."""
        kept = {name: getattr(self, name) for name in ("logs", "raw_pieces", "function")}
        return {**kept, "passes": list(map(asdict, self.passes))}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Compilation":
        return cls(**{**data, "passes": [PassRun(**each) for each in data["passes"]]})

    def add_pass(self, run: PassRun) -> None:
        last = self.passes[-1] if self.passes else None
        if last and (last.setting, last.after) == (run.setting, run.before):
            # A setting may hold a list of passes, which count as one.
            self.passes.pop()
            matches, misses = last.matches + run.matches, last.misses + run.misses
            run = PassRun(run.setting, last.before, run.after, matches, misses)
        self.passes.append(run)
        self.logs["before_pass"] = [each.before for each in self.passes]
        self.logs["after_pass"] = [each.after for each in self.passes]

    def graphs(self, stage: str) -> list[Graph]:
        if stage not in self._parsed:
            graphs = [parse_graph(log) for log in self.logs.get(stage, [])]
            if stage in PASS_STAGES:  # A pass runs on each nested graph by itself.
                graphs = [replace(graph, subgraphs={}) for graph in graphs]
            self._parsed[stage] = graphs
        return self._parsed[stage]

    @property
    def is_cached(self) -> bool:
        """Whether a cache had its forward graph, so that torch logged none."""
        states = [each.state for each in self.lookups if each.cache == FX_CACHE]
        return self.is_untraced or states[:1] == ["hit"]

    def traced(self, stage: str) -> Graph | None:
        """The graph whose inputs have the user's names for those of that stage."""
        if "export" not in self.logs:
            return next(iter(self.graphs("dynamo")), None)
        # AOTInductor keeps a program's weights inside its graph.
        inputs = [
            Placeholder(f"L_{self.names.get(item.name, item.name)}_", item.type)
            for item in self.graphs("export")[0].inputs
            if stage == "export" or item.name in self.arguments
        ]
        return Graph(inputs, [], ast.Constant(None))

    @property
    def stages(self) -> list[str]:
        """The stages to keep. Dynamo's counts if the backend changed it, or logged no other."""
        later = [stage for stage in STAGES[1:] if stage in self.logs]
        return (
            ["dynamo", *later] if "rewritten" in later or not (later or self.is_cached) else later
        )

    @property
    def final_stage(self) -> str:
        stages = ("post_grad", "aot", "export", "rewritten")
        return next((each for each in stages if each in self.logs), "dynamo")

    @property
    def final_graphs(self) -> list[Graph]:
        """The graphs that run in the forward pass, with what a backend left outside its pieces."""
        graphs = self.graphs(self.final_stage)
        if self.raw_pieces is None or self.final_stage == "rewritten":
            return graphs
        (outer,) = self.graphs("rewritten")
        kept = {name: graph for name, graph in outer.subgraphs.items() if name in self.raw_pieces}
        return [replace(outer, subgraphs=kept), *graphs]

    def counted_graphs(self, stage: str | None) -> list[Graph]:
        """A stage's graphs. Of several passes, the first gives the before, the last the after."""
        if stage is None:
            return self.final_graphs
        if stage == "rewritten" and stage not in self.logs:
            return self.graphs("dynamo")
        if stage not in PASS_STAGES or not self.passes:
            return self.graphs(stage)
        setting = self.passes[0 if stage == "before_pass" else -1].setting
        pairs = zip(self.passes, self.graphs(stage), strict=True)
        return [graph for run, graph in pairs if run.setting == setting]


@dataclass(frozen=True)
class Printout:
    """A cell's graphs by stage, with those of later compiles after the first."""

    compilations: Sequence[Compilation] = ()
    name: str = ""
    argument_order: Sequence[str] = ()
    device: str = "cpu"
    other_ranks: Mapping[int, "Printout"] = field(default_factory=dict)

    def texts(self, show: Callable[[Graph, GraphSignature], str] = canonical) -> dict[str, str]:
        return {
            stage: "\n\n".join(show(*each) for each in graphs)
            for stage, graphs in self._graphs().items()
        }

    def places(self) -> dict[str, list[Place | None]]:
        """Where each statement of the texts comes from."""
        return {
            stage: [place for each in graphs for place in numbered(*each).places]
            for stage, graphs in self._graphs().items()
        }

    def _graphs(self) -> dict[str, list[tuple[Graph, GraphSignature]]]:
        """A stage on which ranks differ has each other form once, named after its ranks."""
        found = self._own_graphs()
        others = {rank: each._own_graphs() for rank, each in self.other_ranks.items()}  # noqa: SLF001
        for stage in STAGES if others else ():
            alike: dict[str, list[int]] = {}
            for rank, graphs in {0: found, **others}.items():
                text = "".join(canonical(*each) for each in graphs.get(stage, ()))
                alike.setdefault(text, []).append(rank)
            for ranks in list(alike.values())[1:]:
                suffix = "_on_rank_" + "_".join(map(str, ranks))
                found[stage] = found.get(stage, []) + [
                    (graph, replace(signature, name=signature.name + suffix))
                    for graph, signature in others[ranks[0]].get(stage, ())
                ]
        return found

    def _own_graphs(self) -> dict[str, list[tuple[Graph, GraphSignature]]]:
        found: dict[str, list[tuple[Graph, GraphSignature]]] = {}
        for each in self.compilations:
            is_split = each.logs.get("aot", [])[1:] or each.raw_pieces is not None
            for stage in each.stages:
                is_whole = stage in STAGES[:2] or not (is_split or stage in BACKWARD_STAGES)
                dynamo = each.traced(stage)
                for index, graph in enumerate(each.graphs(stage)):
                    name = each.function or self.name
                    name = each.passes[index].setting if stage in PASS_STAGES else name
                    signature = GraphSignature(
                        name, self.device, self.argument_order, dynamo, is_whole
                    )
                    found.setdefault(stage, []).append((graph, signature))
        return found

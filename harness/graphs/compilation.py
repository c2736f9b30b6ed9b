"""What one compile of a function logged and counted."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from harness.graphs.canonical import Signature, canonical, numbered
from harness.graphs.notes import Place
from harness.graphs.parse import Graph, parse_graph
from harness.model.stages import BACKWARD_STAGES, PASS_STAGES, STAGES


@dataclass(frozen=True)
class PassRun:
    """One of the user's passes, on one forward graph."""

    setting: str
    before: str
    after: str
    matches: int
    misses: list[str]  # Why its patterns match nothing more.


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
    _parsed: dict[str, list[Graph]] = field(default_factory=dict, repr=False)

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
    def stages(self) -> list[str]:
        """The stages to keep. Dynamo's counts if the backend changed it, or logged no other."""
        later = [stage for stage in STAGES[1:] if stage in self.logs]
        return ["dynamo", *later] if "rewritten" in later or not later else later

    @property
    def final_stage(self) -> str:
        return next(
            each for each in ("post_grad", "aot", "rewritten", "dynamo") if each in self.logs
        )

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

    def texts(self, show: Callable[[Graph, Signature], str] = canonical) -> dict[str, str]:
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

    def _graphs(self) -> dict[str, list[tuple[Graph, Signature]]]:
        found: dict[str, list[tuple[Graph, Signature]]] = {}
        for each in self.compilations:
            dynamo = each.graphs("dynamo")[0]
            is_split = each.logs.get("aot", [])[1:] or each.raw_pieces is not None
            for stage in each.stages:
                is_whole = stage in STAGES[:2] or not (is_split or stage in BACKWARD_STAGES)
                for index, graph in enumerate(each.graphs(stage)):
                    name = each.passes[index].setting if stage in PASS_STAGES else self.name
                    signature = Signature(name, self.device, self.argument_order, dynamo, is_whole)
                    found.setdefault(stage, []).append((graph, signature))
        return found

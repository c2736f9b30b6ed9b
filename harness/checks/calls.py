"""`calls`: how often a graph calls an op."""

from __future__ import annotations

from dataclasses import dataclass

from harness.checks.callee import Callee, parse_callee
from harness.checks.counting import (
    NO_PASS,
    Count,
    Parts,
    parse_count,
    tally,
    unmet,
    what_passes_did,
)
from harness.engine.cell import Cell, Expectation
from harness.graphs.parse import Node
from harness.model.errors import DeclarationError, did_you_mean, points_at_user
from harness.model.findings import Finding
from harness.model.modes import Mode, Selector
from harness.model.report import count
from harness.model.stages import BACKWARD_STAGES, PASS_STAGES, STAGES


@points_at_user
def calls(
    op: object, n: int, *, modes: Selector | None = None, at: str | None = None
) -> Expectation:
    """The final graph, or that of the stage `at`, calls `op` exactly `n` times.

    `op` is an op, "namespace::name", a Triton kernel, or a function such as `torch.sigmoid`.
    """
    if at is not None and at not in STAGES:
        raise DeclarationError(
            f"There is no stage {at!r}.{did_you_mean(at, STAGES)} They are {', '.join(STAGES)}."
        )
    return Calls(modes, parse_count("calls", n), parse_callee("calls", op), at)


@dataclass(frozen=True, eq=False)
class Calls(Count):
    callee: Callee
    at: str | None

    def applies_in(self, mode: Mode) -> bool:
        return not (self.at in BACKWARD_STAGES and mode.inference)

    def states_count_of(self, op: str) -> bool:
        return op == self.callee.bare_name and self.at not in ("dynamo", "before_pass")

    def judge_parts(self, cell: Cell, parts: Parts) -> Finding | None:
        at = self.at
        title = f"calls({self.callee}, {self.n}{f', at={at!r}' if at else ''})"
        if self.callee.is_missing:  # A typo must not pass as zero calls.
            return unmet("no_such_op", title, "there is no such op")
        if not any(each.counted_graphs(at) for each in parts):
            return unmet("no_such_graph", title, _why_no_graph(at))
        nodes, is_after_passes = _nodes(parts, at), at in (None, "after_pass", "post_grad")
        if not self.n and is_after_passes and self._is_decomposed(parts):
            problem = "torch takes it apart before your pass runs, so this would always hold"
            advice = f"Count one of its parts. The pass gets: {tally(_nodes(parts, 'before_pass'))}"
            return unmet("decomposed", title, problem, [advice])
        if (found := sum(map(self.callee.is_called_by, nodes))) == self.n:
            return None
        hints = [f"It calls: {tally(nodes)}", *(what_passes_did(parts) if is_after_passes else ())]
        if at == "rewritten" and not any(at in each.logs for each in parts):
            hints.append("The backend left Dynamo's graph as it was.")
        stage = at or parts[0].final_stage
        problem = f"the {stage} graph calls it {count(found, 'time')}"
        return unmet("calls", title, problem, hints, (stage, found))

    def _is_decomposed(self, parts: Parts) -> bool:
        def has_it(stage: str) -> bool:
            return any(node.function == self.callee.bare_name for node in _nodes(parts, stage))

        is_passed = any(each.passes for each in parts)
        return is_passed and has_it("rewritten") and not (has_it("before_pass") or has_it("aot"))


def _nodes(parts: Parts, stage: str | None) -> list[Node]:
    graphs = (graph for each in parts for graph in each.counted_graphs(stage))
    return [node for graph in graphs for node in graph.all_nodes()]


def _why_no_graph(stage: str | None) -> str:
    if stage in PASS_STAGES:
        return NO_PASS
    cause = ", or no result requires grad" if stage in BACKWARD_STAGES else ""
    return f"there is no {stage} graph: this mode's backend makes none{cause}"

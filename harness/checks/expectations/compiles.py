"""`compiles` and `graph_breaks=`: how often, and in how many parts, a case is compiled."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness._torch.compiler.capture import can_see_graph_breaks
from harness.checks.expectations.counting import Counts, Times, parse_count, unmet
from harness.engine.cell import Cell, Compiled, Expectation
from harness.model.errors import display_path, points_at_user
from harness.model.findings import Finding
from harness.model.modes import Selector
from harness.model.report import count
from harness.runners.runner import Runner


@points_at_user
def compiles(n: Times, *, modes: Selector | None = None) -> Expectation:
    """Expects that `n` of the cell's calls, at the case's sizes, make torch compile."""
    return Compiles(modes, parse_count("compiles", n, least=1))


@dataclass(frozen=True, eq=False)
class Compiles(Expectation):
    n: Counts

    def holds_by_default_in(self, runner: Runner) -> bool:
        # The production modes compile at other calls than the standard ones.
        return not (
            runner.is_exported or runner.varies_calls or runner.restarts
        ) and super().holds_by_default_in(runner)

    def judge(self, cell: Cell, compiled: Compiled) -> Finding | None:
        calls = {each.call for each in compiled.compilations}
        if len(calls) in self.n:
            return None
        details = [
            f"Again{cell.scenario.label(each.call)}: {recompile_reason(each.recompile_reasons)}"
            for each in compiled.compilations
            if each.call > min(calls)
        ]
        if not (cell.mode.dynamic or cell.runner.is_automatic) and len(cell.spec.inputs) > 1:
            details.append("Static modes use only the first of the case's sizes.")
        problem = f"the case was compiled {count(len(calls), 'time')}"
        return unmet("compiles", f"compiles({self.n})", problem, details, len(calls))


def recompile_reason(reasons: Sequence[str]) -> str:
    """torch's reasons in one line. It gives one for each earlier compile, after its id."""
    lines = (re.sub(r"^\d+/\d+: ", "", each).partition("\n")[0] for each in reasons)
    return "; ".join(dict.fromkeys(" ".join(line.split()) for line in lines)) or "no reason given"


@dataclass(frozen=True, eq=False)
class GraphBreaks(Expectation):
    n: Counts
    can_be_idle = False

    def judge(self, cell: Cell, compiled: Compiled) -> Finding | None:
        breaks = compiled.graph_breaks
        if not (breaks or can_see_graph_breaks()):
            headline = "Graph breaks cannot be seen on this torch, so none was counted"
            return Finding("crash", "lost_log", headline, at_fault="setup", subject="graph_breaks")
        if len(breaks) in self.n:
            return None
        details = [f"{display_path(Path(place))}: {reason}" for place, reason in breaks.items()]
        problem = f"the graph breaks in {count(len(breaks), 'place')}"
        return unmet("graph_breaks", f"graph_breaks={self.n}", problem, details, len(breaks))

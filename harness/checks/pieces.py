"""`pieces`: how a backend partitions the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from harness.checks.callee import Callee, parse_callee
from harness.checks.counting import Count, Parts, parse_count, tally, unmet
from harness.engine.cell import Cell, Expectation
from harness.model.errors import DeclarationError, points_at_user
from harness.model.findings import Finding
from harness.model.modes import Selector
from harness.model.report import count


@points_at_user
def pieces(
    n: int, *, outside: Sequence[object] | None = None, modes: Selector | None = None
) -> Expectation:
    """The backend splits off `n` submodules, and leaves just the ops in `outside` around them."""
    if not isinstance(outside, list | tuple | set | None):
        raise DeclarationError(f"outside= takes a list of ops or functions; got {outside!r}.")
    callees = None if outside is None else [parse_callee("outside=", each) for each in outside]
    return Pieces(modes, parse_count("pieces", n), callees)


@dataclass(frozen=True, eq=False)
class Pieces(Count):
    outside: Sequence[Callee] | None

    def states_count_of(self, op: str) -> bool:
        return True

    def judge_parts(self, cell: Cell, parts: Parts) -> Finding | None:
        title, wanted = f"pieces({self.n})", self.outside
        for callee in (each for each in wanted or () if each.is_missing):
            return unmet("no_such_op", title, f"there is no such op as {callee}")
        outer = [graph for each in parts for graph in each.counted_graphs("rewritten")]
        nodes = [node for graph in outer for node in graph.nodes]
        found = sum(bool(node.submodule) for node in nodes)
        outside = [node for node in nodes if node.function and not node.submodule]
        problems = [] if found == self.n else [f"the backend made {count(found, 'piece')}"]
        if wanted is not None:
            if extra := [node for node in outside if not any(c.is_called_by(node) for c in wanted)]:
                problems.append(f"it left {tally(extra)} outside")
            if lost := [callee for callee in wanted if not any(map(callee.is_called_by, outside))]:
                problems.append(f"it did not leave {', '.join(map(str, lost))} outside")
        details = [f"Outside the pieces: {tally(outside)}"]
        return unmet("pieces", title, "; ".join(problems), details, found) if problems else None

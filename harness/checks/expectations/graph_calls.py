"""`calls` and `pieces`: what a graph calls, and how a backend has split it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness._torch.compiler.printing import kernel_name
from harness._torch.ops.library import find_op, find_overloads, is_custom, name_of
from harness.checks.expectations.counting import (
    NO_PASS,
    Count,
    Parts,
    Times,
    parse_count,
    pass_hints,
    tally,
    unmet,
)
from harness.engine.cell import Cell, Expectation
from harness.graphs.canonical import NAMESPACE_SUFFIX, display_op_name, stable_op_name
from harness.graphs.collective_names import collective_of, kind_of
from harness.graphs.parse import OP_WRAPPERS, Node
from harness.model.errors import DeclarationError, did_you_mean, points_at_user
from harness.model.findings import Finding
from harness.model.modes import Mode, Selector
from harness.model.report import count
from harness.model.stages import BACKWARD_STAGES, PASS_STAGES, STAGES
from harness.runners.runner import Runner


@dataclass(frozen=True)
class Callee:
    name: str  # An op's `namespace.name[.overload]`, or a function's own name.
    by_name: bool = False  # An op's name also stands for its namesakes from other files.
    collective: str = ""  # Its kind, if it is one.

    @property
    def is_op(self) -> bool:
        return "." in self.name

    @property
    def bare_name(self) -> str:
        return self.name.split(".")[1] if self.is_op else self.name

    def __str__(self) -> str:
        return display_op_name(self.name)

    @property
    def is_missing(self) -> bool:
        renamed = self.name.replace(".", f"{NAMESPACE_SUFFIX}2.", 1)
        return self.is_op and not (find_overloads(self.name) or find_overloads(renamed))

    def is_called_by(self, node: Node) -> bool:
        if self.collective:  # In any of its forms, since torch turns one into another.
            return collective_of(node.op) == self.collective
        if self.is_op:
            op = stable_op_name(node.op) if self.by_name else node.op
            return f"{op}.".startswith(f"{self.name}.")
        # `auto_functionalized` stands for both versions, so that a count of 0 holds in neither.
        if self.name in OP_WRAPPERS:
            return node.wrapper in (self.name, f"{self.name}_v2")
        # A function also stands for the method and the built-in op of its name.
        found = find_op(node.op) if node.op else None
        is_users = node.submodule or (found and is_custom(found))
        return not is_users and node.function == self.name


def parse_callee(taker: str, value: object) -> Callee:
    if isinstance(value, str) and re.fullmatch(r"\w+::\w+(\.\w+)?", value):
        return Callee(name := value.replace("::", "."), True, collective_of(name))
    if isinstance(value, str) and value in OP_WRAPPERS:
        return Callee(value)
    if name := name_of(value) or kernel_name(value):
        return Callee(name, collective=collective_of(name))
    home = getattr(getattr(value, "__objclass__", value), "__module__", None)
    name = getattr(value, "__name__", "")
    is_function = callable(value) and not isinstance(value, type) and name.isidentifier()
    if is_function and str(home).partition(".")[0] in ("torch", "_operator"):
        return Callee(name, collective=kind_of(name) * str(home).startswith("torch.distributed"))
    raise DeclarationError(
        f'{taker} takes an op, "namespace::name" or a function of torch; got {value!r}.'
    )


@points_at_user
def calls(
    op: object, n: Times, *, modes: Selector | None = None, at: str | None = None
) -> Expectation:
    """Expects that the final graph, or that of the stage `at`, calls `op` `n` times.

    `op` is an op, "namespace::name", a Triton kernel, or a function such as `torch.sigmoid`.
    As in every expectation, `n` may be a `range`, or (least, most).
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

    def holds_by_default_in(self, runner: Runner) -> bool:
        if self.at == "export":
            return runner.is_exported
        is_logged = not runner.is_exported or self.at in (None, "post_grad", *PASS_STAGES)
        return is_logged and super().holds_by_default_in(runner)

    def states_count_of(self, op: str) -> bool:
        is_named = op == self.callee.bare_name or kind_of(op) == (self.callee.collective or None)
        return is_named and self.at not in ("dynamo", "before_pass")

    def judge_parts(self, cell: Cell, parts: Parts) -> Finding | None:
        at = self.at
        title = f"calls({self.callee}, {self.n}{f', at={at!r}' if at else ''})"
        if self.callee.is_missing:  # A typo must not pass as zero calls.
            return unmet("no_such_op", title, "there is no such op")
        if not any(each.counted_graphs(at) for each in parts):
            return unmet("no_such_graph", title, _why_no_graph(at))
        nodes, is_after_passes = _nodes(parts, at), at in (None, "after_pass", "post_grad")
        if 0 in self.n and is_after_passes and self._is_decomposed(parts):
            problem = "torch takes it apart before your pass runs, so this would always hold"
            advice = f"Count one of its parts. The pass gets: {tally(_nodes(parts, 'before_pass'))}"
            return unmet("decomposed", title, problem, [advice])
        if (found := sum(map(self.callee.is_called_by, nodes))) in self.n:
            return None
        hints = [f"It calls: {tally(nodes)}", *(pass_hints(parts) if is_after_passes else ())]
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


@points_at_user
def pieces(
    n: Times, *, outside: Sequence[object] | None = None, modes: Selector | None = None
) -> Expectation:
    """Expects that the backend splits off `n` submodules, with just `outside` around them."""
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
        problems = [] if found in self.n else [f"the backend made {count(found, 'piece')}"]
        if wanted is not None:
            if extra := [node for node in outside if not any(c.is_called_by(node) for c in wanted)]:
                problems.append(f"it left {tally(extra)} outside")
            if lost := [callee for callee in wanted if not any(map(callee.is_called_by, outside))]:
                problems.append(f"it did not leave {', '.join(map(str, lost))} outside")
        details = [f"Outside the pieces: {tally(outside)}"]
        return unmet("pieces", title, "; ".join(problems), details, found) if problems else None

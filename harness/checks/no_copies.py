"""Judges `no_copies()`: by the addresses that kernels get, and for temporaries by the graph."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness._torch.ops.kernels import KernelArg, watching
from harness._torch.ops.library import BUILTIN_NAMESPACES, Op, find_op, find_overloads, schema_of
from harness.api.inputs import Inputs
from harness.engine.play import Program, address
from harness.graphs.canonical import stable_op_name
from harness.graphs.compilation import Compilation
from harness.graphs.flow import copies_written_back, memory_owners
from harness.graphs.parse import Graph, Node, names_in
from harness.model.report import finding
from harness.model.stages import BACKWARD_STAGES


@dataclass(frozen=True)
class Delivery:
    """A tensor that a kernel got, and the arguments of the case whose storage it lies in."""

    handed: KernelArg
    owner: str | None

    @property
    def place(self) -> tuple[str, str]:
        return self.handed.op, self.handed.argument


def custom_ops(compilations: Sequence[Compilation]) -> list[Op]:
    names = {
        node.op
        for compilation in compilations
        for stage in compilation.logs  # Dynamo's graph has the ops that a backend replaces.
        if stage not in BACKWARD_STAGES
        for graph in compilation.graphs(stage)
        for node in graph.all_nodes()
        if node.op and node.op.partition(".")[0] not in BUILTIN_NAMESPACES
    }
    return list(dict.fromkeys(op for name in sorted(names) for op in find_overloads(name)))


def watch_calls(program: Program, calls: Sequence[Inputs], ops: list[Op]) -> list[list[Delivery]]:
    deliveries = []
    for index, inputs in enumerate(calls):
        arguments = program.arguments(inputs, index)
        paths: dict[int, list[str]] = {}
        for path, value in arguments.values().items():
            paths.setdefault(address(value), []).append(f"`{path}`")
        owners = {place: " and ".join(sharing[:3]) for place, sharing in paths.items()}
        with watching(ops) as handed:
            program.invoke(arguments, index)
        deliveries.append([Delivery(each, owners.get(each.storage_address)) for each in handed])
    return deliveries


def judge_copies(
    eager: list[list[Delivery]], compiled: list[list[Delivery]], compilations: Sequence[Compilation]
) -> str | None:
    if not any(compiled):
        return "no_copies(): no custom op was handed a tensor, so there is nothing to check"
    found: dict[tuple[str, str], str] = {}
    for expected, actual in zip(eager, compiled, strict=True):
        for place, text in _copied_arguments(expected, actual):
            found.setdefault(place, text)
    seen = {(op, argument.partition("[")[0]) for op, argument in found}
    for graph in (
        graph for each in compilations for top in each.final_graphs for graph in top.walk()
    ):
        for place in _copied_in_graph(graph):
            if place not in seen:
                found.setdefault(place, "is a clone that is written back afterwards")
    if not found:
        return None
    return finding(
        "no_copies(): a kernel works on a copy, not on its caller's memory",
        [
            f"{stable_op_name(op).removesuffix('.default')}: `{argument}` {text}"
            for (op, argument), text in found.items()
        ],
    )


def _copied_arguments(
    eager: list[Delivery], compiled: list[Delivery]
) -> Iterator[tuple[tuple[str, str], str]]:
    """Calls are matched by count, since the compiler may reorder, merge or replace them."""
    elsewhere = Counter(each.place for each in compiled if each.owner is None)
    elsewhere -= Counter(each.place for each in eager if each.owner is None)
    reached = {each.owner for each in compiled}
    still_called = {each.handed.op for each in compiled}
    for each in eager:
        # A pass may have put another op in this one's place, which must then get the memory.
        replaced = each.handed.mutated and each.handed.op not in still_called
        if each.owner and (elsewhere[each.place] or (replaced and each.owner not in reached)):
            size = each.handed.nbytes
            yield each.place, f"is a copy ({size} bytes); in eager it lies in {each.owner}"


def _copied_in_graph(graph: Graph) -> Iterator[tuple[str, str]]:
    owners, copies = memory_owners(graph), copies_written_back(graph)
    for node in graph.nodes:
        for name, value in _mutated_arguments(node):
            if any(owners.get(each) in copies for each in names_in(value)):
                yield node.target, name


def _mutated_arguments(node: Node) -> Iterator[tuple[str, ast.expr]]:
    op = find_op(node.target) if node.target else None
    if op and op.namespace not in BUILTIN_NAMESPACES:
        arguments = schema_of(op).arguments
        values = dict(zip((argument.name for argument in arguments), node.args, strict=False))
        values.update(node.keywords)
        for argument in arguments:
            if argument.mutated and argument.name in values:
                yield argument.name, values[argument.name]

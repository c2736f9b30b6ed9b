"""`no_copies`: judged by the addresses that kernels get, and for temporaries by the graph."""

import ast
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from harness._torch.ops.kernels import KernelArg, watching
from harness._torch.ops.library import (
    BUILTIN_NAMESPACES,
    Op,
    coordinates,
    find_op,
    find_overloads,
    schema_of,
)
from harness._torch.pytree import plain_tensors
from harness.checks.cell_run import run_cell
from harness.checks.expectations.counting import unmet
from harness.compare.leaves import address
from harness.engine.arguments import Arguments
from harness.engine.cell import Cell, Compiled, Expectation
from harness.engine.play import Observer
from harness.graphs.canonical import stable_op_name
from harness.graphs.compilation import Compilation
from harness.graphs.flow import copies_written_back, memory_owners
from harness.graphs.parse import Graph, Node, names_in
from harness.model.errors import points_at_user
from harness.model.findings import Finding
from harness.model.modes import Selector
from harness.model.stages import BACKWARD_STAGES


@points_at_user
def no_copies(*, modes: Selector | None = None) -> Expectation:
    """Expects that custom ops' kernels work on the caller's own memory, as they do in eager."""
    return NoCopies(modes)


@dataclass(frozen=True, eq=False)
class NoCopies(Expectation):
    def observe(self, compiled: Compiled, play_again: Callable[[Observer], object]) -> object:
        play_again(watcher := _DeliveryLog(_custom_ops(compiled.compilations)))
        return watcher

    def judge(self, cell: Cell, compiled: Compiled) -> Finding | None:
        if cell.scenario.cuda_graphs:
            return self._without_cuda_graphs(cell)
        watcher: _DeliveryLog = compiled.observed
        if not cell.consensus.any(any(watcher.calls)):
            problem = "no custom op was handed a tensor, so there is nothing to check"
            return unmet("nothing_to_check", "no_copies()", problem)
        # An exported program has weights of its own.
        eager = _DeliveryLog(watcher.ops, only_passed=cell.runner.is_exported)
        cell.play_eager(observer=eager, records=False)
        found: dict[tuple[str, str], str] = {}
        for expected, actual in zip(eager.calls, watcher.calls, strict=True):
            for place, text in _copied_arguments(expected, actual):
                found.setdefault(place, text)
        seen = {(op, argument.partition("[")[0]) for op, argument in found}
        for top in (graph for each in compiled.compilations for graph in each.final_graphs):
            for place in (place for graph in top.walk() for place in _copied_in_graph(graph)):
                if place not in seen:
                    found.setdefault(place, "is a clone that is written back afterwards")
        details = [
            f"{stable_op_name(op).removesuffix('.default')}: `{argument}` {text}"
            for (op, argument), text in found.items()
        ]
        problem = "a kernel works on a copy, not on its caller's memory"
        return unmet("no_copies", "no_copies()", problem, details) if found else None

    def _without_cuda_graphs(self, cell: Cell) -> Finding | None:
        """A replay never reaches the dispatcher, so the same code is watched with none."""
        alone = [(self, [cell.mode])]
        spec = replace(cell.spec, cuda_graphs=False, expectations=[*alone], known_bugs=[])
        return next(iter(run_cell(replace(cell, spec=spec)).findings), None)


@dataclass(frozen=True)
class Delivery:
    """A tensor that a kernel got, and the arguments of the case whose storage it lies in."""

    tensor: KernelArg
    owner: str | None

    @property
    def place(self) -> tuple[str, str]:
        return self.tensor.op, self.tensor.argument


@dataclass
class _DeliveryLog:
    """An observer of the tensors that these ops' kernels receive in each call."""

    ops: list[Op]
    only_passed: bool = False  # Whether what a module or a closure holds has no owner.
    calls: list[list[Delivery]] = field(default_factory=list)

    @contextmanager
    def __call__(self, arguments: Arguments) -> Iterator[None]:
        paths: dict[int, list[str]] = {}
        for path, value in arguments.values().items():
            paths.setdefault(address(value), []).append(f"`{path}`")
        passed = set(map(address, plain_tensors([arguments.args, arguments.kwargs])))
        owners = {
            place: " and ".join(sharing[:3])
            for place, sharing in paths.items()
            if place in passed or not self.only_passed
        }
        with watching(self.ops) as received:
            yield
        self.calls.append([Delivery(each, owners.get(each.storage_address)) for each in received])


def _custom_ops(compilations: Sequence[Compilation]) -> list[Op]:
    names = {
        node.op
        for compilation in compilations
        for stage in compilation.logs  # Dynamo's graph has the ops that a backend replaces.
        if stage not in BACKWARD_STAGES
        for graph in compilation.graphs(stage)
        for node in graph.all_nodes()
        if node.op and node.op.partition(".")[0] not in BUILTIN_NAMESPACES
    }
    ops = (op for name in sorted(names) for op in find_overloads(name))
    return list(dict.fromkeys(op for op in ops if not coordinates(op)))


def _copied_arguments(
    eager: list[Delivery], compiled: list[Delivery]
) -> Iterator[tuple[tuple[str, str], str]]:
    """The copies among one call's deliveries.

    They are matched by count, since the compiler may reorder, merge or replace calls.
    """
    elsewhere = Counter(each.place for each in compiled if each.owner is None)
    elsewhere -= Counter(each.place for each in eager if each.owner is None)
    reached = {each.owner for each in compiled}
    still_called = {each.tensor.op for each in compiled}
    for each in eager:
        # A pass may have put another op in this one's place, which must then get the memory.
        replaced = each.tensor.mutated and each.tensor.op not in still_called
        if each.owner and (elsewhere[each.place] or (replaced and each.owner not in reached)):
            size = each.tensor.nbytes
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

"""Prints a graph so that it changes only when the computation does. See docs/goldens.md."""

import ast
import functools
import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.graphs.diff.statements import UNNAMED
from harness.graphs.flow import builtin_name
from harness.graphs.names import restyled
from harness.graphs.notes import Place
from harness.graphs.order import computes_size, ordered_nodes
from harness.graphs.parse import Graph, Node, Placeholder, as_python, names_in, op_name
from harness.graphs.placeholders import (
    name_inputs,
    same_inputs,
    size_origins,
    traced_order,
    unclear_sources,
)
from harness.graphs.types import UNBACKED, Symbols, plain_sizes, scalar_expression, symbols_in

# `op` appends this and a number to a namespace in which the op's name is taken.
NAMESPACE_SUFFIX = "__harness"

_PROCESS_COUNTERS = ("kernel_idx", "constant_args_idx")
_DEVICE = re.compile(r"(?:torch\.)?device\(type='(\w+)'(?:, index=(\d+))?\)")
_ASSERTION = "Runtime assertion failed"


def stable_op_name(name: str) -> str:
    """An op's name whatever else the process had registered before it."""
    return re.sub(rf"^(\w+?){NAMESPACE_SUFFIX}\d+\b", r"\1", name)


@functools.lru_cache(maxsize=4096)
def display_op_name(name: str) -> str:
    """An op's name as `namespace::name`, from that or a graph's `namespace.name.default`."""
    dotted = stable_op_name(name.replace("::", ".")).removesuffix(".default")
    return dotted.replace(".", "::", 1)


@dataclass(frozen=True)
class GraphSignature:
    """What a graph's text takes from outside the graph."""

    name: str
    device: str = "cpu"
    argument_order: Sequence[str] = ()
    dynamo: Graph | None = None  # The compile's first graph, which has the user's names.
    has_dynamos_inputs: bool = True  # False for a backward graph, and for a piece.


class Numbered(NamedTuple):
    text: str
    places: list[Place | None]  # Of each statement, `return` included.


def canonical(graph: Graph, signature: GraphSignature) -> str:
    """The text of a graph as format 2 has it."""
    return restyled(numbered(graph, signature).text)


def numbered(graph: Graph, signature: GraphSignature) -> Numbered:
    """The same statements, one to a line, with temporaries called `t0`, `t1` and so on."""
    printer = _Printer(Symbols(signature.device))
    return Numbered("\n".join(printer.graph(graph, signature)), printer.places)


def in_format_1(graph: Graph, signature: GraphSignature) -> str:
    printer = _Format1Printer(Symbols(signature.device, tells_indices_apart=False))
    return "\n".join(printer.function(graph, signature))


def of_saved_log(graph: Graph, device: str) -> Numbered:
    """With no Dynamo graph, only their order tells apart two integers that are no tensor's size."""
    symbols = Symbols(device)
    read = {name for node in graph.nodes for name in node.reads}
    for item in sorted(graph.inputs, key=lambda item: bool(scalar_expression(item.type))):
        if item.name in read or not scalar_expression(item.type):
            symbols.rename(item.type)
    printer = _Printer(symbols)
    return Numbered("\n".join(printer.function(graph, GraphSignature("graph"))), printer.places)


def statements_under_own_names(graph: Graph, inputs: Mapping[str, str]) -> list[str]:
    """The statements in canonical spelling, with only the `inputs` renamed."""
    printer = _Printer(Symbols("cpu"))
    printer.names.update(inputs)
    lines = [f"{node.name} = {printer.value(node)}" for node in graph.all_nodes()]
    return [*lines, f"return {printer.text(graph.result)}"]


class _Printer(ast.NodeTransformer):
    # A user's name gives way to the printer's own.
    _OWN_NAME = re.compile(rf"(t|s|u|zf|zuf)\d+|_|aten|device|inf|nan|{UNNAMED.pattern}")

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._counters: dict[str, dict[str, int]] = {}
        self.places: list[Place | None] = []
        self.names: dict[str, str] = {}
        self._sizes: dict[str, str] = {}
        self._taken: set[str] = set()
        self._parameters: dict[Placeholder, str] = {}  # The first function's names stay.

    def graph(self, graph: Graph, signature: GraphSignature) -> list[str]:
        """The function, with comments on where its sizes and its inputs come from."""
        dynamo, order = signature.dynamo, signature.argument_order
        if not dynamo:
            return self.function(graph, signature)
        origins, shown, comments = size_origins(dynamo, order), set(), []
        exact: dict[Placeholder, str] = {}
        inputs = name_inputs(graph, None, order)
        if signature.has_dynamos_inputs and same_inputs(graph, dynamo):
            inputs = name_inputs(graph, dynamo, order)
            shown = {size for item in inputs for size in plain_sizes(item.type)}
            sources = dict(zip(graph.inputs, dynamo.inputs, strict=True))
            unclear = unclear_sources(dynamo, order)
            exact = {x: unclear[sources[x].name] for x in inputs if sources[x].name in unclear}
        else:
            # The order of such inputs is torch's, and must not decide the numbers.
            types = [item.type for item in inputs] + [node.type for node in graph.nodes]
            used = set(symbols_in(" ".join(types)))
            self._symbols.rename(" ".join(symbol for symbol in origins if symbol in used))
            if signature.has_dynamos_inputs:
                comments = [f"traced: {name}" for name in traced_order(dynamo, order)]
        header, *body = self.function(graph, signature)
        comments += [f"{self._parameters[item]} is {source}" for item, source in exact.items()]
        comments += [
            f"{self._symbols.rename(symbol)} is {origins[symbol]}"
            for symbol in self._symbols.seen
            if symbol in origins and symbol not in shown
        ]
        return [header, *(f"    # {each}" for each in comments), *body]

    def function(self, graph: Graph, signature: GraphSignature) -> list[str]:
        self.names, self._sizes, self._taken = {}, {}, set()
        dynamo = signature.dynamo if signature.has_dynamos_inputs else None
        is_named = dynamo and same_inputs(graph, dynamo)
        parameters = []
        for item, name in name_inputs(graph, dynamo, signature.argument_order).items():
            unused = self._unused_name(name) if is_named else name
            self._parameters.setdefault(item, unused)
            parameters.append(self._bind(item.name, unused, item.type))
        for item in graph.inputs:
            if item.name not in self.names:
                self._sizes[item.name] = scalar_expression(item.type) or ""
        body = [*self._statements(graph), f"return {self.text(graph.result)}"]
        self.places.append(None)
        for title, subgraph in graph.subgraphs.items():
            body += self.function(subgraph, GraphSignature(title))
        header = f"def {signature.name}({', '.join(parameters)}):"
        return [header, *(f"    {line}" for line in body)]

    def _unused_name(self, name: str) -> str:
        while self._OWN_NAME.fullmatch(name) or keyword.iskeyword(name) or name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _bind(self, old: str, new: str, annotation: str) -> str:
        self.names[old] = new
        return f"{new}: {self._symbols.annotation(annotation)}" if annotation else new

    def _statements(self, graph: Graph) -> list[str]:
        used = {*names_in(graph.result), *(n for node in graph.nodes for n in node.reads)}
        lines = []
        temporaries = 0
        for node in ordered_nodes(graph, list(self.names)):
            value = self.value(node)
            # Each pass gives a data-dependent size a new symbol; the statement says what it is.
            is_untyped = computes_size(node) and UNBACKED.search(node.type)
            annotation = "" if is_untyped or self._constant(node) else node.type
            if isinstance(node.value, ast.Name):
                self.names[node.name] = value
                continue
            if node.name in used:
                lines.append(f"{self._bind(node.name, f't{temporaries}', annotation)} = {value}")
                temporaries += 1
            elif _only_unpacks(node):
                continue
            elif annotation and not builtin_name(node).endswith("_"):
                lines.append(f"{self._bind(node.name, '_', annotation)} = {value}")
            else:
                lines.append(value)
            self.places.append(node.place)
        return lines

    def _constant(self, node: Node) -> str:
        return node.constant

    def value(self, node: Node) -> str:
        value = node.value
        if isinstance(value, ast.Call) and builtin_name(node).startswith("_assert"):
            short = [ast.Constant(_ASSERTION) if _is_assertion(x) else x for x in value.args]
            value = ast.Call(value.func, short, value.keywords)
        return self._constant(node) or self.text(value)

    def text(self, expression: ast.expr) -> str:
        return ast.unparse(self.visit(expression))

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Makes a new node, since the graph is read again."""

        def visited(value: object) -> object:
            if isinstance(value, list):
                return list(map(visited, value))
            return self.visit(value) if isinstance(value, ast.AST) else value

        return type(node)(**{name: visited(value) for name, value in ast.iter_fields(node)})

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._sizes:
            size = self._symbols.expression(self._sizes[node.id])
            return ast.Name(size if size.isalnum() else f"({size})")
        return ast.Name(self.names.get(node.id, node.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if name := op_name(node):
            name = stable_op_name(name).removeprefix("higher_order.")
            return ast.Name(name.removesuffix(".default") if name.count(".") > 1 else name)
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (device := self._device(node)) is not None:
            return ast.Name(device or "device")
        keywords = [
            self._renumbered(item)
            for item in node.keywords
            if not (item.arg == "device" and self._device(item.value) == "")
        ]
        return self.generic_visit(ast.Call(node.func, node.args, keywords))

    def _renumbered(self, item: ast.keyword) -> ast.keyword:
        if item.arg not in _PROCESS_COUNTERS:
            return item
        seen = self._counters.setdefault(item.arg, {})
        number = seen.setdefault(ast.unparse(item.value), len(seen))
        return ast.keyword(item.arg, ast.Constant(number))

    def _device(self, node: ast.expr) -> str | None:
        """How to print a device: empty for the run's own, and None for what is no device."""
        is_call = isinstance(node, ast.Call) and not node.args
        if not (found := _DEVICE.fullmatch(ast.unparse(node)) if is_call else None):
            return None
        _, _, index = (name := self._symbols.device(":".join(found.groups("")))).partition(":")
        return name and found[0].replace(f"index={found[2]}", f"index={index}")


class _Format1Printer(_Printer):
    """Prints no constant, and respells what is inside strings as it does what is outside."""

    _OWN_NAME = re.compile(r"(t|s|u|zf|zuf)\d+|_")

    def _constant(self, node: Node) -> str:
        return ""

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not isinstance(node.value, str):
            return node
        return ast.Constant(_ASSERTION if _is_assertion(node) else as_python(node.value))


def _is_assertion(node: ast.expr) -> bool:
    """The rest of such a message repeats the condition, with the names of nodes and symbols."""
    return isinstance(node, ast.Constant) and str(node.value).startswith(f"{_ASSERTION} for expr")


def _only_unpacks(node: Node) -> bool:
    """Whether the node takes an element of a result, as some versions do for unread ones."""
    return isinstance(node.value, ast.Subscript) and isinstance(node.value.slice, ast.Constant)

"""Prints a graph so that it changes only when the computation does. See docs/goldens.md."""

import ast
import keyword
import re
from collections.abc import Mapping, Sequence

from harness.graphs.flow import builtin_name
from harness.graphs.inputs import name_inputs
from harness.graphs.order import computes_size, ordered_nodes
from harness.graphs.parse import Graph, Node, names_in, op_name
from harness.graphs.types import Symbols, scalar_expression

# `op` appends this and a number to a namespace in which the op's name is taken.
NAMESPACE_SUFFIX = "__harness"

_GENERATED_NAME = re.compile(r"(t|s|u|zf|zuf)\d+|_")
_PROCESS_COUNTERS = ("kernel_idx", "constant_args_idx")
_ASSERTION = "Runtime assertion failed"
_UNBACKED = re.compile(r"\bu\d+\b")


def stable_op_name(name: str) -> str:
    """An op's name whatever else the process had registered before it."""
    return re.sub(rf"^(\w+?){NAMESPACE_SUFFIX}\d+\b", r"\1", name)


def display_op_name(name: str) -> str:
    """An op's name as `namespace::name`, from that or a graph's `namespace.name.default`."""
    dotted = stable_op_name(name.replace("::", ".")).removesuffix(".default")
    return dotted.replace(".", "::", 1)


def canonical(
    graph: Graph,
    name: str,
    dynamo: Graph | None = None,
    argument_order: Sequence[str] = (),
    device: str = "cpu",
    sizes_in_order: bool = False,
) -> str:
    """The canonical text of a graph, as a function called `name`.

    `dynamo` is the Dynamo graph that `graph` came from: it has the user's argument names.
    Without it, only `sizes_in_order` tells apart two integer inputs that are no tensor's size.
    """
    symbols = Symbols(device)
    if sizes_in_order:
        read = {name for node in graph.nodes for name in node.reads}
        for item in sorted(graph.inputs, key=lambda item: bool(scalar_expression(item.type))):
            if item.name in read or not scalar_expression(item.type):
                symbols.rename(item.type)
    printer = _Printer(symbols, device, {})
    return "\n".join(printer.function(graph, name, dynamo, argument_order))


def statements_under_own_names(graph: Graph, inputs: Mapping[str, str]) -> list[str]:
    """The statements in canonical spelling, with only the `inputs` renamed."""
    printer = _Printer(Symbols("cpu"), "cpu", {})
    printer.names.update(inputs)
    lines = [f"{node.name} = {printer.text(node.value)}" for node in graph.all_nodes()]
    return [*lines, f"return {printer.text(graph.result)}"]


class _Printer(ast.NodeTransformer):
    def __init__(self, symbols: Symbols, device: str, counters: dict[str, dict[str, int]]) -> None:
        self._symbols = symbols
        self._own_device = re.compile(rf"(torch\.)?device\(type='{device}'(, index=\d+)?\)")
        self._device = device
        self._counters = counters
        self.names: dict[str, str] = {}
        self._sizes: dict[str, str] = {}
        self._taken: set[str] = set()

    def function(
        self, graph: Graph, name: str, dynamo: Graph | None = None, order: Sequence[str] = ()
    ) -> list[str]:
        parameters = []
        for item, wanted in name_inputs(graph, dynamo, order).items():
            parameters.append(self._bind(item.name, self._unused_name(wanted), item.type))
        for item in graph.inputs:
            if item.name not in self.names:
                self._sizes[item.name] = scalar_expression(item.type) or ""
        body = [*self._statements(graph), f"return {self.text(graph.result)}"]
        for title, subgraph in graph.subgraphs.items():
            body += _Printer(self._symbols, self._device, self._counters).function(subgraph, title)
        return [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)]

    def _unused_name(self, name: str) -> str:
        while _GENERATED_NAME.fullmatch(name) or keyword.iskeyword(name) or name in self._taken:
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
            value = self.text(node.value)
            # Each pass gives a data-dependent size a new symbol; the statement says what it is.
            annotation = "" if computes_size(node) and _UNBACKED.search(node.type) else node.type
            if isinstance(node.value, ast.Name):
                self.names[node.name] = value
            elif node.name in used:
                lines.append(f"{self._bind(node.name, f't{temporaries}', annotation)} = {value}")
                temporaries += 1
            elif _only_unpacks(node):
                continue
            elif annotation and not builtin_name(node).endswith("_"):
                lines.append(f"{self._bind(node.name, '_', annotation)} = {value}")
            else:
                lines.append(value)
        return lines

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
        # The rest repeats the asserted condition, with the names of nodes and symbols.
        if isinstance(node.value, str) and node.value.startswith(f"{_ASSERTION} for expression"):
            return ast.Constant(_ASSERTION)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._is_own_device(node):
            return ast.Name("device")
        keywords = [
            self._renumbered(item)
            for item in node.keywords
            if not (item.arg == "device" and self._is_own_device(item.value))
        ]
        return self.generic_visit(ast.Call(node.func, node.args, keywords))

    def _renumbered(self, item: ast.keyword) -> ast.keyword:
        if item.arg not in _PROCESS_COUNTERS:
            return item
        seen = self._counters.setdefault(item.arg, {})
        number = seen.setdefault(ast.unparse(item.value), len(seen))
        return ast.keyword(item.arg, ast.Constant(number))

    def _is_own_device(self, node: ast.expr) -> bool:
        return (
            isinstance(node, ast.Call)
            and not node.args
            and bool(self._own_device.fullmatch(ast.unparse(node)))
        )


def _only_unpacks(node: Node) -> bool:
    """Whether the node takes an element of a result, as some versions do for unread ones."""
    return isinstance(node.value, ast.Subscript) and isinstance(node.value.slice, ast.Constant)

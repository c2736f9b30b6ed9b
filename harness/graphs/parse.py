"""Reads the text of one logged FX graph."""

from __future__ import annotations

import ast
import functools
import keyword
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.model import limits

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CLASS = re.compile(r"class (\S+)\(torch\.nn\.Module\):")
_OBJECT_REPR = re.compile(r"<(?:function |class )?([\w.]+)[^<>\n]* at 0x[0-9a-fA-F]+>")
# An op's argument may be called `from`, and older versions print it as it is.
_KEYWORD_ARGUMENT = re.compile(rf"((?:\(|, )(?:{'|'.join(keyword.kwlist)})) = ")
OP_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "with_effects")
_OPERATORS = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "Pow": "pow", "MatMult": "matmul", "USub": "neg", "Invert": "invert"},
    **{"BitAnd": "and_", "BitOr": "or_", "BitXor": "xor", "LShift": "lshift", "RShift": "rshift"},
    **{"Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "Eq": "eq", "NotEq": "ne"},
}


class UnreadableGraphError(ValueError):
    """The text is not a graph as torch prints them."""


@dataclass(frozen=True)
class Input:
    name: str
    type: str


@dataclass(frozen=True)
class Node:
    name: str
    type: str
    value: ast.expr

    @functools.cached_property
    def reads(self) -> list[str]:
        return names_in(self.value)

    @functools.cached_property
    def target(self) -> str:
        """The op that the node calls, as `namespace.name[.overload]`; else empty."""
        return op_name(self.value.func) if isinstance(self.value, ast.Call) else ""

    @property
    def args(self) -> list[ast.expr]:
        return self.value.args if isinstance(self.value, ast.Call) else []

    @property
    def wrapper(self) -> str:
        """The higher-order op that stands in for a call of another op; else empty."""
        name = self.target.removeprefix("higher_order.")
        return name if name in OP_WRAPPERS else ""

    @property
    def op(self) -> str:
        """The op that runs, whether it is called directly or through a wrapper."""
        return next(filter(None, map(op_name, self.args)), "") if self.wrapper else self.target

    @property
    def function(self) -> str:
        """The bare name of the op, function, method or operator; empty if there is none."""
        if self.kernel or self.op:
            return self.kernel or self.op.split(".")[1]
        match self.value:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                return name
            case ast.BinOp(op=sign) | ast.UnaryOp(op=sign) | ast.Compare(ops=[sign]):
                return _OPERATORS.get(type(sign).__name__, "")
        return ""

    @property
    def kernel(self) -> str:
        """The Triton kernel that the node launches."""
        is_launch = self.target.startswith("higher_order.triton_kernel_wrapper")
        for item in self.value.keywords if is_launch and isinstance(self.value, ast.Call) else []:
            if item.arg == "kernel" and isinstance(item.value, ast.Constant):
                return str(item.value.value)
        return ""

    @property
    def submodule(self) -> str:
        match self.value:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                return name
        return ""


@dataclass
class Graph:
    inputs: list[Input]
    nodes: list[Node]
    result: ast.expr
    subgraphs: dict[str, Graph] = field(default_factory=dict)

    def walk(self) -> Iterator[Graph]:
        yield self
        for subgraph in self.subgraphs.values():
            yield from subgraph.walk()

    def all_nodes(self) -> Iterator[Node]:
        for graph in self.walk():
            yield from graph.nodes


def strip_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def op_name(expression: ast.expr) -> str:
    parts = []
    while isinstance(expression, ast.Attribute):
        parts.append(expression.attr)
        expression = expression.value
    is_op = isinstance(expression, ast.Name) and (expression.id, *parts[-1:]) == ("torch", "ops")
    return ".".join(reversed(parts[:-1])) if is_op else ""


def names_in(expression: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]


def parse_graph(log: str) -> Graph:
    """Parses one log record; what stands before its `class` line is ignored."""
    text = strip_colour(log)
    if len(text) > limits.GRAPH_BYTES:
        raise UnreadableGraphError(f"it is {limits.larger_than(limits.GRAPH_BYTES)}")
    start = _CLASS.search(text)
    if not start:
        raise UnreadableGraphError("the log holds no 'class ...(torch.nn.Module):' line")
    # Names such as <lambda> and reprs such as <Foo object at 0x7f> are not Python.
    source = _CLASS.sub(lambda match: f"class {_identifier(match[1])}:", text[start.start() :])
    source = _OBJECT_REPR.sub(lambda match: _identifier(match[1]), source)
    source = _KEYWORD_ARGUMENT.sub(r"\1_ = ", source)
    too_deep = UnreadableGraphError(f"it is nested more than {limits.NESTING} deep, the limit")
    try:
        module = ast.parse(source).body[0]
    except SyntaxError as error:
        if "too many" in error.msg:
            raise too_deep from None
        raise UnreadableGraphError(f"{error.msg} in {(error.text or '').strip()[:200]!r}") from None
    except (RecursionError, MemoryError):
        raise too_deep from None
    except ValueError as error:  # A null byte.
        raise UnreadableGraphError(str(error)) from None
    if _is_deeper(module, limits.NESTING):
        raise too_deep
    assert isinstance(module, ast.ClassDef)
    return _read_class(module)


def _is_deeper(root: ast.AST, limit: int) -> bool:
    level = [root]
    for _ in range(limit):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level)


def _identifier(text: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", text)


def _read_class(module: ast.ClassDef) -> Graph:
    forward = next((item for item in module.body if isinstance(item, ast.FunctionDef)), None)
    if forward is None:
        raise UnreadableGraphError(f"{module.name} has no forward function")
    graph = Graph(
        inputs=[Input(arg.arg, _read_type(arg.annotation)) for arg in forward.args.args[1:]],
        nodes=[],
        result=ast.Constant(None),
        subgraphs={
            item.name: _read_class(item) for item in module.body if isinstance(item, ast.ClassDef)
        },
    )
    for statement in forward.body:
        match statement:
            case ast.Assign(value=ast.Constant(value=None)) | ast.Expr(value=ast.Constant()):
                pass  # `x = None` only frees memory.
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                graph.nodes.append(Node(name, _read_type(statement.annotation), value))
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                graph.nodes.append(Node(name, "", value))
            case ast.Assign(targets=[ast.Subscript(value=base, slice=index)], value=value):
                setitem = ast.Call(ast.Name("setitem"), [base, index, value], [])
                graph.nodes.append(Node("", "", setitem))
            case ast.AugAssign(target=ast.Name(id=name), op=sign, value=value):
                in_place = ast.Name(f"i{_OPERATORS.get(type(sign).__name__, '').rstrip('_')}")
                graph.nodes.append(Node("", "", ast.Call(in_place, [ast.Name(name), value], [])))
            case ast.Expr(value=value):
                graph.nodes.append(Node("", "", value))
            case ast.Return(value=result):
                graph.result = result or graph.result
            case ast.Pass():
                pass
            case _:
                raise UnreadableGraphError(f"unexpected statement {ast.unparse(statement)!r}")
    return graph


def _read_type(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant):
        return str(annotation.value)
    return ast.unparse(annotation) if annotation else ""

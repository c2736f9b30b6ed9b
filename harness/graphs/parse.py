"""Parses graphs: as torch logs them, and the statements of their canonical text."""

from __future__ import annotations

import ast
import functools
import keyword
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from harness.graphs.notes import Notes, Place, SizeSource, split_notes
from harness.model import limits

STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# Colours, cursor movements, window titles and character sets.
_TERMINAL_CODE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
)
_CLASS = re.compile(r"class (\S+)\(torch\.nn\.Module\):")
_OBJECT_REPR = re.compile(r"<(?:function |class )?([\w.]+)[^<>\n]* at 0x[0-9a-fA-F]+>")
# An op's argument may be called `from`, and older versions print it as it is.
_KEYWORD_ARGUMENT = re.compile(rf"((?:\(|, )(?:{'|'.join(keyword.kwlist)})) = ")
_NOT_PYTHON = re.compile(
    "|".join(["#.*", STRING, *(each.pattern for each in (_CLASS, _OBJECT_REPR, _KEYWORD_ARGUMENT))])
)
SOURCE_COMMENT = re.compile(
    r"\s*# (?:(?:Backward .*?)?File: (.+?):(\d+) in .*?, code: (.*)|No stacktrace found.*)"
)
_DEEP_LINE = 200  # No shorter line can overflow Python's parser.
_UNPACK, _PACK = "fx_pytree.tree_flatten_spec", "pytree.tree_unflatten"
_OPS, _HIGHER_ORDER = "torch.ops.", "torch.ops.higher_order."
OP_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "with_effects")
_OPERATORS = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "Pow": "pow", "MatMult": "matmul", "USub": "neg", "Invert": "invert"},
    **{"BitAnd": "and_", "BitOr": "or_", "BitXor": "xor", "LShift": "lshift", "RShift": "rshift"},
    **{"Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "Eq": "eq", "NotEq": "ne"},
}


class UnreadableGraphError(ValueError):
    """The text is not a graph as torch prints them."""

    line = ""  # The one that is not Python, if there is one.


@dataclass(frozen=True)
class Placeholder:
    name: str
    type: str


@dataclass(frozen=True)
class Node:
    name: str
    type: str
    value: ast.expr
    place: Place | None = None
    constant: str = ""  # The value of a constant tensor, as an expression.

    @functools.cached_property
    def reads(self) -> list[str]:
        return names_in(self.value)

    @functools.cached_property
    def callee(self) -> str:
        """The dotted name of what the node calls, as it is written; else empty."""
        return dotted_name(self.value.func) if isinstance(self.value, ast.Call) else ""

    @functools.cached_property
    def target(self) -> str:
        """The op that the node calls, as `namespace.name[.overload]`; else empty."""
        return op_name(self.value.func) if isinstance(self.value, ast.Call) else ""

    @property
    def args(self) -> list[ast.expr]:
        return self.value.args if isinstance(self.value, ast.Call) else []

    @property
    def keywords(self) -> dict[str, ast.expr]:
        listed = self.value.keywords if isinstance(self.value, ast.Call) else []
        return {str(item.arg): item.value for item in listed}

    @property
    def wrapper(self) -> str:
        """The higher-order op that stands in for a call of another op; else empty."""
        name = self.callee.removeprefix(_HIGHER_ORDER)
        return name if name in OP_WRAPPERS else ""

    @property
    def wrapped(self) -> str:
        """The dotted name of the op that the wrapper stands in for; else empty."""
        ops = (each for each in self.args if isinstance(each, ast.Attribute))
        return next(map(dotted_name, ops), "") if self.wrapper else ""

    @property
    def op(self) -> str:
        """The op that runs, whether it is called directly or through a wrapper."""
        return self.wrapped.removeprefix(_OPS) if self.wrapper else self.target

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
        is_launch = self.callee.removeprefix(_HIGHER_ORDER).startswith("triton_kernel_wrapper")
        name = self.keywords.get("kernel") if is_launch else None
        return str(name.value) if isinstance(name, ast.Constant) else ""

    @property
    def submodule(self) -> str:
        match self.value:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                return name
        return ""


@dataclass
class Graph:
    inputs: list[Placeholder]
    nodes: list[Node]
    result: ast.expr
    subgraphs: dict[str, Graph] = field(default_factory=dict)
    # Only of Dynamo's graph:
    sources: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, list[SizeSource]] = field(default_factory=dict)

    def walk(self) -> Iterator[Graph]:
        yield self
        for subgraph in self.subgraphs.values():
            yield from subgraph.walk()

    def all_nodes(self) -> Iterator[Node]:
        for graph in self.walk():
            yield from graph.nodes


def strip_colour(text: str) -> str:
    return _TERMINAL_CODE.sub("", text)


def dotted_name(expression: ast.expr) -> str:
    """The text of an expression such as `a.b.c`; empty for any other."""
    parts = []
    while isinstance(expression, ast.Attribute):
        parts.append(expression.attr)
        expression = expression.value
    return ".".join([expression.id, *reversed(parts)]) if isinstance(expression, ast.Name) else ""


def op_name(expression: ast.expr) -> str:
    name = dotted_name(expression)
    return name.removeprefix(_OPS) if name.startswith(_OPS) else ""


def names_in(expression: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]


def parse_graph(log: str) -> Graph:
    """Parses one log record; what stands before its `class` line is ignored."""
    text, notes = split_notes(strip_colour(log))
    if len(text) > limits.GRAPH_BYTES:
        raise UnreadableGraphError(f"it is {limits.larger_than(limits.GRAPH_BYTES)}")
    start = _CLASS.search(text)
    if not start:
        raise UnreadableGraphError("the log holds no 'class ...(torch.nn.Module):' line")
    source = _NOT_PYTHON.sub(
        lambda found: found[0] if found[0][0] in "#'\"" else as_python(found[0]),
        text[start.start() :],
    )
    module = _parse(source)
    assert isinstance(module, ast.ClassDef)
    return _read_class(module, notes or Notes(), {} if notes else _commented_places(source))


def as_python(text: str) -> str:
    """Respells names such as <lambda> and reprs such as <Foo object at 0x7f>."""
    text = _CLASS.sub(lambda match: f"class {_identifier(match[1])}:", text)
    text = _OBJECT_REPR.sub(lambda match: _identifier(match[1]), text)
    return _KEYWORD_ARGUMENT.sub(r"\1_ = ", text)


def _commented_places(source: str) -> dict[int, Place]:
    """By line, the source that torch's last comment names. A saved log has no more than that."""
    places, place = {}, None
    for number, line in enumerate(source.split("\n") if "# File: " in source else (), 1):
        if found := SOURCE_COMMENT.fullmatch(line):
            place = Place("", found[1], int(found[2]), found[3]) if found[1] else None
        elif place:
            places[number] = place
    return places


def parse_expression(text: str) -> Node:
    """Parses what a canonical statement computes or returns."""
    statement = _parse(text)
    if not isinstance(statement, ast.Expr | ast.Return) or statement.value is None:
        raise UnreadableGraphError(f"unexpected statement {text!r}")
    return Node("", "", statement.value)


def _parse(source: str) -> ast.stmt:
    too_deep = UnreadableGraphError(f"it is nested more than {limits.NESTING} deep, the limit")
    try:
        statement = next(iter(ast.parse(source).body), ast.Pass())
    except SyntaxError as error:
        if "too many" in error.msg:
            raise too_deep from None
        line = (error.text or "").strip()
        unreadable = UnreadableGraphError(f"{error.msg} in {line[:200]!r}")
        unreadable.line = line
        raise unreadable from None
    except RecursionError:
        raise too_deep from None
    except MemoryError:
        if any(map(_overflows_parser, source.split("\n"))):
            raise too_deep from None
        raise
    except ValueError as error:  # A null byte.
        raise UnreadableGraphError(str(error)) from None
    if _is_deeper(statement, limits.NESTING):
        raise too_deep
    return statement


def _overflows_parser(line: str) -> bool:
    """Python's parser reports its own depth limit as a MemoryError, however much memory is left."""
    if len(line) < _DEEP_LINE:
        return False
    try:
        with suppress(SyntaxError):
            ast.parse(line.strip()[: limits.MIB // 16])
    except (MemoryError, RecursionError):
        return True
    return False


def _is_deeper(root: ast.AST, limit: int) -> bool:
    level = [root]
    for _ in range(limit):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level)


def _identifier(text: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", text)


def _read_class(module: ast.ClassDef, notes: Notes, by_line: Mapping[int, Place]) -> Graph:
    forward = next((item for item in module.body if isinstance(item, ast.FunctionDef)), None)
    if forward is None:
        raise UnreadableGraphError(f"{module.name} has no forward function")
    graph = Graph(
        inputs=[Placeholder(arg.arg, _read_type(arg.annotation)) for arg in forward.args.args[1:]],
        nodes=[],
        result=ast.Constant(None),
        subgraphs={
            item.name: _read_class(item, notes.subgraphs.get(item.name, Notes()), by_line)
            for item in module.body
            if isinstance(item, ast.ClassDef)
        },
        sources=notes.sources,
        sizes=notes.sizes,
    )

    def add(name: str, annotation: str, value: ast.expr) -> None:
        place = notes.places.get(name) or by_line.get(statement.lineno)
        graph.nodes.append(Node(name, annotation, value, place, notes.constants.get(name, "")))

    declared: list[Placeholder] = []
    for statement in forward.body:
        match statement:
            case ast.Assign(value=ast.Constant(value=None)) | ast.Expr(value=ast.Constant()):
                pass  # `x = None` only frees memory.
            case ast.AnnAssign(target=ast.Name(id=name), value=None):
                # An exported graph declares its inputs, and unpacks them from its arguments.
                declared.append(Placeholder(name, _read_type(statement.annotation)))
            case ast.Assign(targets=[ast.Tuple(elts=items)], value=ast.Call(func=unpacker)) if (
                dotted_name(unpacker) == _UNPACK
            ):
                types = {each.name: each.type for each in declared}
                graph.inputs = [Placeholder(x, types.get(x, "")) for x in map(dotted_name, items)]
            case ast.Return(value=ast.Call(func=packer, args=[result, _])) if (
                dotted_name(packer) == _PACK
            ):
                graph.result = result
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                add(name, _read_type(statement.annotation), value)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                add(name, "", value)
            case ast.Assign(targets=[ast.Subscript(value=base, slice=index)], value=value):
                add("", "", ast.Call(ast.Name("setitem"), [base, index, value], []))
            case ast.AugAssign(target=ast.Name(id=name), op=sign, value=value):
                in_place = ast.Name(f"i{_OPERATORS.get(type(sign).__name__, '').rstrip('_')}")
                add("", "", ast.Call(in_place, [ast.Name(name), value], []))
            case ast.Expr(value=value):
                add("", "", value)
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

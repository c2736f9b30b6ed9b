"""Reads canonical text as statements that do not depend on how values are named."""

import ast
import functools
import re
from dataclasses import dataclass

from harness.graphs.flow import VIEWS
from harness.graphs.parse import UnreadableGraphError, parse_expression
from harness.graphs.wrapping import signature_parts, unwrapped

# What a statement calls if it calls no function.
DEF, INPUT, RETURN, GETITEM, ARITHMETIC = "def", "input", "return", "getitem", "arithmetic"
ORIGIN = "origin"  # A comment that says where a size or the inputs come from.
VALUE = "_"

_ASSIGNMENT = re.compile(r"(\w+)(?:: (.+?))? = (.*)")
UNNAMED = re.compile(r"arg(\d+|_[\da-f]{3}(_\d+)?)")
_BUILTIN = ("aten", "prims", "torch", "math", "operator", "self", VALUE)


@dataclass(frozen=True)
class GraphStatement:
    lines: range
    function: int  # The index of its `def`.
    callee: str
    op: str  # What runs: the callee, unless that is a wrapper such as `auto_functionalized`.
    type: str
    form: str  # The expression, with VALUE for each value that it reads.
    operands: tuple[int, ...] = ()
    name: str = ""  # Of its value, if anything can read that.

    @property
    def line(self) -> int:
        return self.lines.start

    @property
    def builtin(self) -> str:
        """The built-in op's bare name, as `clone` for `x.clone()`; empty for a custom op."""
        parts = self.op.split(".")
        return parts[1] if parts[0] in _BUILTIN and parts[1:] else ""

    @property
    def is_custom(self) -> bool:
        is_kernel = self.callee.startswith(("triton_kernel_wrapper", "flex_attention"))
        return is_kernel or (not self.builtin and "." in self.op)

    @property
    def is_structure(self) -> bool:
        return self.callee in (DEF, INPUT, RETURN, GETITEM, ORIGIN)

    @property
    def is_size(self) -> bool:
        return self.type.startswith("Sym(") or self.builtin.startswith("sym_")

    @property
    def computes(self) -> bool:
        """Whether it costs a pass over memory."""
        is_free = self.builtin in VIEWS or self.builtin.startswith(("empty", "_assert"))
        return not (is_free or self.is_structure or self.is_size)


def read_statements(text: str) -> list[GraphStatement]:
    """The statements of all functions in the text. A line of another shape is an opaque one."""
    statements: list[GraphStatement] = []
    scope: dict[str, int] = {}
    function = 0
    for lines, line in unwrapped(text):
        if line.startswith("def "):
            scope, function = {}, len(statements)
            head, parameters = signature_parts(line)
            statements.append(GraphStatement(lines, function, DEF, DEF, "", head[4:-1]))
            for name, _, annotation in (each.partition(": ") for each in parameters):
                scope[name] = len(statements)
                form = "" if UNNAMED.fullmatch(name) else name
                statements.append(
                    GraphStatement(lines, function, INPUT, INPUT, annotation, form, (), name)
                )
        elif line.startswith("#"):
            statements.append(GraphStatement(lines, function, ORIGIN, ORIGIN, "", line[1:].strip()))
        else:
            assignment = _ASSIGNMENT.fullmatch(line)
            name, annotation, expression = assignment.groups("") if assignment else ("", "", line)
            callee, op, form, operands = _read(expression, scope)
            if name := name * (name != VALUE):
                scope[name] = len(statements)
            statements.append(
                GraphStatement(lines, function, callee, op, annotation, form, operands, name)
            )
    return statements


def _read(text: str, scope: dict[str, int]) -> tuple[str, str, str, tuple[int, ...]]:
    """The callee, op, form and operands of a statement."""
    try:
        called, wrapped, names = _outline(text)
    except UnreadableGraphError:
        return ARITHMETIC, ARITHMETIC, text, ()
    read = [(start, name) for start, name in names if name in scope]
    form = text.encode()  # Columns count bytes.
    for start, name in reversed(read):
        form = form[:start] + VALUE.encode() + form[start + len(name.encode()) :]
    root, dot, rest = called.partition(".")
    callee = (VALUE if root in scope else root) + dot + rest
    if text.startswith("return "):
        callee = RETURN
    elif not callee:
        callee = GETITEM if form.startswith(f"{VALUE}[".encode()) else ARITHMETIC
    return callee, wrapped or callee, form.decode(), tuple(scope[name] for _, name in read)


@functools.lru_cache(maxsize=4096)  # Layers, stages and modes repeat their statements.
def _outline(text: str) -> tuple[str, str, list[tuple[int, str]]]:
    """What an expression calls, what that stands in for, and its names with their columns."""
    node = parse_expression(text)
    names = [(x.col_offset, x.id) for x in ast.walk(node.value) if isinstance(x, ast.Name)]
    return node.callee, node.wrapped or node.kernel, sorted(names)

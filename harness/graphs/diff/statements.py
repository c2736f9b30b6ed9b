"""Reads canonical text as statements that do not depend on how temporaries are numbered."""

from __future__ import annotations

import re
from dataclasses import dataclass

from harness.graphs.flow import VIEWS
from harness.graphs.parse import OP_WRAPPERS

# What a statement calls if it calls no function.
DEF, INPUT, RETURN, GETITEM, ARITHMETIC = "def", "input", "return", "getitem", "arithmetic"
VALUE = "_"

_HEADER = re.compile(r"def ([^(]*)\((.*)\):")
_PARAMETER = re.compile(r"(?:[^,()\[\]]|\[[^\]]*\]|\([^()]*(?:\([^()]*\)[^()]*)*\))+")
_ASSIGNMENT = re.compile(r"(t\d+|_)(?:: (.+?))? = (.*)")
_STRING_OR_NAME = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])[^\W\d]\w*(?!\w|=[^=])"""
)
_CALL = re.compile(r"([\w.]+)\(")
_WRAPPED = re.compile(r"\w+\((?:_, )?([\w.]+)")
_KERNEL = re.compile(r"triton_kernel_wrapper\w*\(kernel='(\w+)'")
_UNNAMED = re.compile(r"arg\d+")
_BUILTIN = ("aten", "prims", "torch", "math", "operator", "self", VALUE)


@dataclass(frozen=True)
class Statement:
    line: int
    function: int  # The index of its `def`.
    callee: str
    op: str  # What runs: the callee, unless that is a wrapper such as `auto_functionalized`.
    type: str
    form: str  # The expression, with VALUE for each value that it reads.
    operands: tuple[int, ...] = ()

    @property
    def builtin(self) -> str:
        """`clone` for `aten.clone` and for `x.clone()`; empty for a custom op."""
        parts = self.op.split(".")
        return parts[1] if parts[0] in _BUILTIN and parts[1:] else ""

    @property
    def is_custom(self) -> bool:
        is_kernel = self.callee.startswith(("triton_kernel_wrapper", "flex_attention"))
        return is_kernel or (not self.builtin and "." in self.op)

    @property
    def is_size(self) -> bool:
        return self.type.startswith("Sym(") or self.builtin.startswith("sym_")

    @property
    def computes(self) -> bool:
        """Whether it costs a pass over memory."""
        is_free = self.builtin in VIEWS or self.builtin.startswith(("empty", "_assert"))
        is_structure = self.callee in (DEF, INPUT, RETURN, GETITEM)
        return not (is_free or is_structure or self.is_size)


def read_statements(text: str) -> list[Statement]:
    """Of all functions in the text. A line of another shape is one opaque statement."""
    statements: list[Statement] = []
    scope: dict[str, int] = {}
    function = 0
    for number, line in enumerate(map(str.strip, text.split("\n"))):
        if header := _HEADER.fullmatch(line):
            scope, function = {}, len(statements)
            statements.append(Statement(number, function, DEF, DEF, "", header[1]))
            for parameter in _PARAMETER.findall(header[2]):
                name, _, annotation = parameter.strip().partition(": ")
                scope[name] = len(statements)
                form = "" if _UNNAMED.fullmatch(name) else name
                statements.append(Statement(number, function, INPUT, INPUT, annotation, form))
        elif line:
            assignment = _ASSIGNMENT.fullmatch(line)
            name, annotation, expression = assignment.groups("") if assignment else ("", "", line)
            form, operands = _masked(expression, scope)
            if name not in ("", "_"):
                scope[name] = len(statements)
            statements.append(
                Statement(number, function, *_callee_and_op(form), annotation, form, operands)
            )
    return statements


def _masked(expression: str, scope: dict[str, int]) -> tuple[str, tuple[int, ...]]:
    operands = []

    def mask(match: re.Match[str]) -> str:
        if match[0] not in scope:
            return match[0]
        operands.append(scope[match[0]])
        return VALUE

    return _STRING_OR_NAME.sub(mask, expression), tuple(operands)


def _callee_and_op(form: str) -> tuple[str, str]:
    if form.startswith("return "):
        return RETURN, RETURN
    if not (call := _CALL.match(form)):
        name = GETITEM if form.startswith(f"{VALUE}[") else ARITHMETIC
        return name, name
    inner = _WRAPPED.match(form) if call[1] in OP_WRAPPERS else _KERNEL.match(form)
    return call[1], inner[1] if inner else call[1]

"""`Callee`: an op, a kernel or a function that an expectation looks for in graphs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from harness._torch.ops.library import find_overloads, is_custom, name_of
from harness._torch.triton.graphs import kernel_name
from harness.graphs.canonical import NAMESPACE_SUFFIX, display_op_name, stable_op_name
from harness.graphs.parse import Node
from harness.model.errors import DeclarationError


@dataclass(frozen=True)
class Callee:
    name: str  # An op's `namespace.name[.overload]`, or a function's own name.
    by_name: bool = False  # An op's name also stands for its namesakes from other files.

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
        if self.is_op:
            op = stable_op_name(node.op) if self.by_name else node.op
            return f"{op}.".startswith(f"{self.name}.")
        # A function also stands for the method and the built-in op of its name.
        is_users = node.submodule or (node.op and is_custom(node.op.partition(".")[0]))
        return not is_users and node.function == self.name


def parse_callee(taker: str, value: object) -> Callee:
    if isinstance(value, str) and re.fullmatch(r"\w+::\w+(\.\w+)?", value):
        return Callee(value.replace("::", "."), by_name=True)
    if name := name_of(value) or kernel_name(value):
        return Callee(name)
    home = getattr(getattr(value, "__objclass__", value), "__module__", None)
    name = getattr(value, "__name__", "")
    is_function = callable(value) and not isinstance(value, type) and name.isidentifier()
    if is_function and str(home).partition(".")[0] in ("torch", "_operator"):
        return Callee(name)
    raise DeclarationError(
        f'{taker} takes an op, "namespace::name" or a function of torch; got {value!r}.'
    )

"""`Statement`: one statement of a program, as Python source."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from harness._torch.ops.places import NOWHERE
from harness.graphs.notes import Place


@dataclass(frozen=True)
class Statement:
    text: str
    place: Place = NOWHERE
    contexts: tuple[str, ...] = ()  # The `with` blocks around it.

    @cached_property
    def tree(self) -> ast.stmt:
        return ast.parse(self.text).body[0]

    @cached_property
    def reads(self) -> list[str]:
        """The names that it reads, in their order, each as often as it stands."""
        nodes = list(ast.walk(self.tree))
        updated = [each.target for each in nodes if isinstance(each, ast.AugAssign)]
        names = [x for x in nodes if isinstance(x, ast.Name)]
        names = [x for x in names if isinstance(x.ctx, ast.Load) or x in updated]
        return [each.id for each in sorted(names, key=lambda x: (x.lineno, x.col_offset))]

    @cached_property
    def sets(self) -> list[str]:
        if isinstance(self.tree, ast.FunctionDef | ast.ClassDef):
            return [self.tree.name]
        if isinstance(self.tree, ast.AugAssign):  # A tensor stays the one that it was.
            return []
        names = (each for each in ast.walk(self.tree) if isinstance(each, ast.Name))
        return list(dict.fromkeys(x.id for x in names if isinstance(x.ctx, ast.Store)))

    @property
    def stores(self) -> set[str]:
        """What it sets, or updates as in `n += 1`."""
        names = (each for each in ast.walk(self.tree) if isinstance(each, ast.Name))
        return {each.id for each in names if not isinstance(each.ctx, ast.Load)}

    @property
    def value(self) -> str:
        """The expression that it gives to one name, if that is all it does."""
        tree = self.tree
        if isinstance(tree, ast.Assign) and [type(x) for x in tree.targets] == [ast.Name]:
            return ast.unparse(tree.value)
        return ""

    @cached_property
    def op(self) -> str:
        """What it calls, or else the kind of its operator."""
        value = getattr(self.tree, "value", self.tree)
        if isinstance(value, ast.Call):
            is_method = isinstance(value.func, ast.Attribute) and "." not in ast.unparse(
                value.func.value
            )
            return value.func.attr if is_method else ast.unparse(value.func)  # type: ignore[attr-defined]
        return type(getattr(value, "op", value)).__name__

    def substituted(self, expressions: Mapping[str, str]) -> Statement:
        def change(node: ast.AST) -> str | None:
            return expressions.get(node.id) if isinstance(node, ast.Name) else None

        is_touched = not expressions.keys().isdisjoint([*self.reads, *self.sets])
        return self._changed(change) if is_touched else self

    def resized(self, sizes: Mapping[int, int]) -> Statement:
        def change(node: ast.AST) -> str | None:
            value = node.value if isinstance(node, ast.Constant) else None
            return str(sizes[value]) if type(value) is int and value in sizes else None

        return self._changed(change)

    def _changed(self, change: Callable[[ast.AST], str | None]) -> Statement:
        class Changer(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                text = change(node)
                return ast.parse(text, mode="eval").body if text else self.generic_visit(node)

        return replace(self, text=ast.unparse(Changer().visit(ast.parse(self.text))))

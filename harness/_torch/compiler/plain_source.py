"""Rewrites the source of a graph of Dynamo's as a person would have written it."""

import ast
import pkgutil
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import functional

FUNCTIONAL = {"F": functional}  # What the rewritten source needs among its globals.
FAKE_MODE_SOURCE = """\
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):"""
_GRAD, _AUTOCAST, _INFERENCE = "_set_grad_enabled", "_enter_autocast", "_enter_inference_mode"
_EXITS = {"_exit_autocast": _AUTOCAST, "_exit_inference_mode": _INFERENCE}
_AUTOCAST_ARGUMENTS = ("device_type", "dtype", "enabled")
_IDLE = ("_log_api_usage_once",)


def plain_source(source: str) -> ast.Module:
    """Each statement keeps its line number."""
    tree: ast.Module = _Plain().visit(ast.parse(source))
    return ast.fix_missing_locations(tree)


class _Plain(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        for each in node.args.args:
            each.annotation = None
        node.returns, node.body = None, list(filter(_does_something, node.body))
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        return self.generic_visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        path = ast.unparse(node)
        if re.fullmatch(r"torch\.(_C\._\w+|nn\.functional|functional)\.\w+", path):
            value = pkgutil.resolve_name(path.replace(".", ":", 1))
            name = re.sub("^(fft|linalg|special)_", r"\1.", node.attr)
            home, _, last = name.rpartition(".")
            for prefix, module in (("F", functional), ("torch", torch)):
                if getattr(getattr(module, home, module), last, None) is value:
                    return ast.parse(f"{prefix}.{name}", mode="eval").body
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.slice, ast.Tuple):
            node.slice.elts = list(map(_as_index, node.slice.elts))
        node.slice = _as_index(node.slice)
        return node


def _does_something(statement: ast.stmt) -> bool:
    value = getattr(statement, "value", None)
    frees = isinstance(statement, ast.Assign) and isinstance(value, ast.Constant)
    frees = frees and all(isinstance(x, ast.Name) for x in getattr(statement, "targets", ()))
    return not frees and _callee(statement) not in _IDLE


def _as_index(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Name) and node.id == "Ellipsis":
        return ast.Constant(...)
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "slice" and len(node.args) == 3:
        return ast.Slice(*(None if ast.unparse(x) == "None" else x for x in node.args))
    return node


def _callee(statement: ast.stmt) -> str:
    value = getattr(statement, "value", None)
    return getattr(value.func, "attr", "") if isinstance(value, ast.Call) else ""


def with_contexts(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, tuple[str, ...]]]:
    """Yields each statement with the `with` blocks around it. Dynamo writes those as calls."""
    entered: list[tuple[str, str]] = []
    for statement in body:
        callee = _callee(statement)
        if callee not in (_GRAD, _AUTOCAST, _INFERENCE, *_EXITS):
            yield statement, tuple(text for _, text in entered)
            continue
        args = list(map(ast.unparse, statement.value.args))  # type: ignore[attr-defined]
        open_ones = [x for x in entered if x[0] == _EXITS.get(callee, callee)]
        if open_ones and callee in (_GRAD, *_EXITS):
            entered.remove(open_ones[-1])
        elif callee == _GRAD:
            entered.append((callee, f"torch.{'enable' if args == ['True'] else 'no'}_grad()"))
        elif callee == _INFERENCE:
            entered.append((callee, f"torch.inference_mode({args[0]})"))
        elif callee == _AUTOCAST:
            pairs = zip(_AUTOCAST_ARGUMENTS, args, strict=False)
            named = (f"{name}={each}" for name, each in pairs if each != "None")
            entered.append((callee, f"torch.autocast({', '.join(named)})"))


def without_data() -> AbstractContextManager[object]:
    """A context in which tensors have shapes and no memory, and no kernel runs."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def is_without_data(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.layout == torch.strided


@contextmanager
def transforms_ended() -> Iterator[None]:
    """A part of a graph may begin a `vmap` and not end it."""
    functorch: Any = torch._C._functorch
    depth = functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)

"""Finds the syntax of a live function or class."""

import ast
import copy
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

from harness.model.errors import NotApplicableError
from harness.system.origins import Origin, origin_of_module


class UnportableError(NotApplicableError):
    """Something that the case needs cannot be written as source. The message says what."""


def package_of(value: object) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def is_test_tool(value: object) -> bool:
    return origin_of_module(package_of(value)) in (Origin.HARNESS, Origin.TEST_TOOL)


def function_syntax(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in _nodes(code.co_filename, function.__globals__):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found += [node] if first == code.co_firstlineno else []
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            found += [node] if node.lineno == code.co_firstlineno else []
    if len(found) > 1:
        found = [node for node in found if _fingerprint(_compiled(node)) == _fingerprint(code)]
    if not found:
        raise UnportableError(f"the source of `{code.co_name}` is not in a file")
    return copy.deepcopy(found[0])


def class_syntax(cls: type) -> ast.ClassDef:
    codes = [method.__code__ for method in methods_of(cls)]
    module = sys.modules.get(cls.__module__)
    file = codes[0].co_filename if codes else str(getattr(module, "__file__", ""))
    for node in _nodes(file, {}):
        if (
            isinstance(node, ast.ClassDef)
            and node.name == cls.__name__
            and (not codes or node.lineno <= codes[0].co_firstlineno <= (node.end_lineno or 0))
        ):
            return copy.deepcopy(node)
    raise UnportableError(f"the source of `{cls.__name__}` is not in a file")


def methods_of(cls: type) -> list[types.FunctionType]:
    """The methods written in the class's body, without those that a dataclass generates."""
    members = (inspect.unwrap(getattr(each, "__func__", each)) for each in vars(cls).values())
    return [
        member
        for member in members
        if isinstance(member, types.FunctionType)
        and not member.__code__.co_filename.startswith("<")
    ]


def scope_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}


def free_names(syntax: ast.AST) -> list[str]:
    nodes = list(ast.walk(syntax))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            local -= set(node.names)
    return list(dict.fromkeys(node.id for node in names if node.id not in local))


def _nodes(file: str, scope: dict[str, Any]) -> Iterator[ast.AST]:
    return ast.walk(ast.parse("".join(linecache.getlines(file, scope))))


def _compiled(node: ast.FunctionDef | ast.Lambda) -> types.CodeType:
    outer = compile(ast.unparse(node), "<lambda>", "exec")
    return [item for item in outer.co_consts if isinstance(item, types.CodeType)][-1]


def _fingerprint(code: types.CodeType) -> object:
    """Tells apart the lambdas on one line."""
    constants = [item for item in code.co_consts if isinstance(item, int | float | tuple)]
    return code.co_varnames, {*code.co_names, *code.co_freevars}, constants

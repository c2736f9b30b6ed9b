"""Finds the syntax of a live function or class."""

import ast
import copy
import inspect
import linecache
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from harness.model.errors import NotApplicableError
from harness.system.origins import Origin, is_installed, origin_of_module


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


def without_local_modules(tree: ast.AST, scope: dict[str, Any]) -> dict[str, Any]:
    """Turns `helpers.f` into a name, for modules that are not installed. Returns the new scope."""
    scope, free = dict(scope), set(free_names(tree))
    taken = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}

    class Flattener(ast.NodeTransformer):
        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            self.generic_visit(node)
            owner = getattr(node.value, "id", "")
            module = scope.get(owner) if owner in free else None
            is_local = inspect.ismodule(module) and not is_installed(package_of(module))
            if not (is_local and isinstance(node.ctx, ast.Load) and hasattr(module, node.attr)):
                return node
            name = f"{owner}_{node.attr}" if node.attr in taken else node.attr
            scope[name] = getattr(module, node.attr)
            free.add(name)
            return ast.Name(name, ast.Load())

    Flattener().visit(tree)
    return scope


def only_keeps_arguments(constructor: types.FunctionType) -> bool:
    """Whether it stores each argument under its own name, and so can be given what is stored."""
    code = constructor.__code__
    return set(code.co_names) - {"super", "__init__"} == set(code.co_varnames[1:])


def statements_that_fill(
    module: types.ModuleType, name: str, registers: Callable[[object], bool]
) -> list[ast.stmt]:
    """The top-level statements that make the object, and those that register something with it."""
    scope = vars(module)
    text = "".join(linecache.getlines(scope.get("__file__") or "", scope))
    found: list[ast.stmt] = []
    for statement in ast.parse(text).body:
        targets = getattr(statement, "targets", ())
        if any(getattr(each, "id", "") == name for each in targets):
            found = [statement]
        elif found and not isinstance(statement, ast.ClassDef | ast.If):
            is_defined = isinstance(statement, ast.FunctionDef)
            run = getattr(statement, "decorator_list", []) if is_defined else [statement]
            reached = list(_reached(run, scope, set()))
            is_own = any(each is scope[name] for each in reached)
            if is_own and any(map(registers, reached)) and not any(map(is_test_tool, reached)):
                found.append(statement)
    return found


def _reached(trees: Iterable[ast.AST], scope: dict[str, Any], seen: set[str]) -> Iterator[object]:
    """Yields the globals that the code uses, also through the module's own functions."""
    for node in (each for tree in trees for each in ast.walk(tree)):
        if isinstance(node, ast.Attribute):
            yield from _dotted(node, scope)
        elif isinstance(node, ast.Name) and node.id in scope.keys() - seen:
            seen.add(node.id)
            yield (value := scope[node.id])
            if isinstance(value, types.FunctionType) and value.__globals__ is scope:
                yield from _reached([function_syntax(value)], scope, seen)


def _dotted(node: ast.AST, scope: dict[str, Any]) -> Iterator[object]:
    """Yields what `module.name` stands for."""
    if isinstance(node, ast.Name) and node.id in scope:
        yield scope[node.id]
    elif isinstance(node, ast.Attribute):
        owners = filter(inspect.ismodule, _dotted(node.value, scope))
        yield from (vars(each).get(node.attr) for each in owners)


def _nodes(file: str, scope: dict[str, Any]) -> Iterator[ast.AST]:
    return ast.walk(ast.parse("".join(linecache.getlines(file, scope))))


def _compiled(node: ast.FunctionDef | ast.Lambda) -> types.CodeType:
    outer = compile(ast.unparse(node), "<lambda>", "exec")
    return [item for item in outer.co_consts if isinstance(item, types.CodeType)][-1]


def _fingerprint(code: types.CodeType) -> object:
    """Tells apart the lambdas on one line."""
    constants = [item for item in code.co_consts if isinstance(item, int | float | tuple)]
    return code.co_varnames, {*code.co_names, *code.co_freevars}, constants

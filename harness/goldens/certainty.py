"""Whether a module declares the same cases on every machine. When in doubt, it does not."""

import ast
from collections.abc import Iterator
from pathlib import Path

# Calls into these declare no case, except for `case` itself, and run none of the module's code.
_KNOWN = ("harness", "torch", "triton", "pytest", "expecttest")
# The options that decide which goldens a case has, and which modes they hold.
_DECIDING = ("name", "params", "golden", "modes", "backend")
_STATEMENTS = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef | ast.Assign | ast.Expr
_LITERALS = ast.Constant | ast.List | ast.Tuple | ast.Dict | ast.Attribute | ast.UnaryOp | ast.Name
_CHOICES = ast.IfExp | ast.BoolOp | ast.comprehension


def declares_plainly(source: Path) -> bool:
    """Whether importing it makes no choice and calls no helper. Only known forms are accepted."""
    try:
        body = ast.parse(source.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    if not all(isinstance(each, _STATEMENTS) for each in body):
        return False
    known = dict(_known_names(body))
    fixed = {*known, *(each.name for each in body if isinstance(each, ast.FunctionDef))}
    for statement in body:
        nodes = list(_run_on_import(statement))
        calls = [each for each in nodes if isinstance(each, ast.Call)]
        called = [each.func for each in calls] + getattr(statement, "decorator_list", [])
        if any(isinstance(each, _CHOICES) for each in nodes):
            return False
        if not all(_root(each) in known for each in called):
            return False
        for call in calls:
            is_case = known.get(ast.unparse(call.func), ast.unparse(call.func)).endswith("case")
            options = (each.value for each in call.keywords if each.arg in (None, *_DECIDING))
            if is_case and not all(_is_fixed(each, fixed) for each in options):
                return False
        if isinstance(statement, ast.Assign):
            names = {each.id for each in statement.targets if isinstance(each, ast.Name)}
            fixed = fixed | names if _is_fixed(statement.value, fixed) else fixed - names
    return True


def _known_names(body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    """Each name that is imported from a known package, with what it is called there."""
    for statement in body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                package = (getattr(statement, "module", None) or alias.name).partition(".")[0]
                if package in _KNOWN and not getattr(statement, "level", 0):
                    yield alias.asname or alias.name.partition(".")[0], alias.name


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for name, value in ast.iter_fields(node):
        if name != "body" or not isinstance(node, ast.FunctionDef | ast.Lambda):
            for child in value if isinstance(value, list) else [value]:
                yield from _run_on_import(child) if isinstance(child, ast.AST) else ()


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Call):
        node = node.value if isinstance(node, ast.Attribute) else node.func
    return node.id if isinstance(node, ast.Name) else ""


def _is_fixed(value: ast.expr, fixed: set[str]) -> bool:
    if isinstance(value, ast.Call):
        return ast.unparse(value.func).endswith("Expect")
    nodes = [each for each in ast.walk(value) if isinstance(each, ast.expr)]
    names = {each.id for each in nodes if isinstance(each, ast.Name)}
    return all(isinstance(each, _LITERALS) for each in nodes) and names <= fixed

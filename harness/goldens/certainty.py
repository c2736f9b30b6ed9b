"""Whether a module declares the same cases on every machine. When in doubt, it does not."""

import ast
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# Calls into these declare no case, except for `case` itself, and run none of the module's code.
_KNOWN = ("harness", "torch", "triton", "pytest", "expecttest")
# The options that decide which goldens a case has, and which modes they hold.
_DECIDING = ("name", "params", "golden", "modes", "backend", "compile")
_DEFINITIONS = ast.FunctionDef | ast.ClassDef
_STATEMENTS = _DEFINITIONS | ast.Import | ast.ImportFrom | ast.Assign | ast.Expr | ast.Pass
_LITERALS = ast.Constant | ast.List | ast.Tuple | ast.Dict | ast.Attribute | ast.UnaryOp | ast.Name
_CHOICES = ast.IfExp | ast.BoolOp | ast.comprehension


def declares_plainly(source: Path) -> bool:
    """Whether importing it makes no choice and calls no helper. Only known forms are accepted."""
    try:
        body = ast.parse(source.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    nodes = [node for statement in body for node in _run_on_import(statement)]
    if not all(map(_is_plain, nodes)):
        return False
    # A name that is bound twice may be either, unless both are imports from known packages.
    bindings, imports = Counter(map(_bound_name, nodes)), list(_known_names(body))
    times_imported = Counter(name for name, _ in imports)
    known = {name: there for name, there in imports if bindings[name] == times_imported[name]}
    once = {name for name in bindings if bindings[name] == 1}
    fixed = {*known, *once & {each.name for each in nodes if isinstance(each, _DEFINITIONS)}}
    for each in body:
        if isinstance(each, ast.Assign) and _is_fixed(each.value, fixed):
            fixed |= set(map(_bound_name, each.targets)) & once
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    decorators = [one for each in nodes for one in getattr(each, "decorator_list", [])]
    if not all(_root(each) in known for each in [*(call.func for call in calls), *decorators]):
        return False

    def is_case(node: ast.expr) -> bool:
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        return known.get(name, name).endswith("case")

    options = (each for call in calls if is_case(call) for each in call.keywords)
    deciding = [each.value for each in options if each.arg in (None, *_DECIDING)]
    # A case has the name of its function.
    targets = (each for call in calls if is_case(call.func) for each in call.args)
    deciding += [each for each in targets if not isinstance(each, ast.Lambda)]
    return all(_is_fixed(each, fixed) for each in deciding)


def _is_plain(node: ast.AST) -> bool:
    if isinstance(node, ast.stmt):
        return isinstance(node, _STATEMENTS)
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return isinstance(node, ast.Name)
    return not isinstance(node, _CHOICES) and _bound_name(node) != "*"


def _bound_name(node: ast.AST) -> str:
    match node:
        case ast.Name(ctx=ast.Store()):
            return node.id
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
    return node.name if isinstance(node, _DEFINITIONS) else ""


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

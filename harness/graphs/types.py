"""The type annotations of a logged graph, such as `f32[s77, 3][3, 1]cpu` and `Sym(2*s77)`."""

import ast
import functools
import re
from collections.abc import Callable

SYMBOL = re.compile(r"\b(s|u|zf|zuf)\d+\b")
UNBACKED = re.compile(r"\bu\d+\b")  # A size that depends on data.
_TENSOR = re.compile(r"(\w+)(\[[^\]]*\])(\[[^\]]*\])?([\w:]*)")
_SCALAR = re.compile(r"Sym\((.*)\)")


def scalar_expression(annotation: str) -> str | None:
    """The expression inside `Sym(...)`, or None for other types."""
    match = _SCALAR.fullmatch(annotation)
    return match[1] if match else None


def tensor_parts(annotation: str) -> tuple[str, ...] | None:
    """The dtype, shape, strides and device as they are written, or None for other types."""
    match = _TENSOR.fullmatch(annotation)
    return match.groups("") if match else None


def has_symbols(annotation: str) -> bool:
    match = _TENSOR.fullmatch(annotation)
    return bool(SYMBOL.search(match[2] if match else annotation))


def same_kind(first: str, second: str) -> bool:
    """Whether two stages' annotations can be of one value; later stages may know more sizes."""
    tensors = _TENSOR.fullmatch(first), _TENSOR.fullmatch(second)
    if tensors[0] and tensors[1]:
        one, other = tensors[0], tensors[1]
        symbolic = has_symbols(first) or has_symbols(second)
        return one[1] == other[1] and (symbolic or one[2] == other[2])
    return not any(tensors)


def symbols_in(text: str) -> list[str]:
    return [found[0] for found in SYMBOL.finditer(text)]


def plain_sizes(annotation: str) -> list[str]:
    """The sizes and strides of a tensor, or the value of a number, each as it is written."""
    if parts := tensor_parts(annotation):
        return [each for part in parts[1:3] for each in re.split(r", (?![^()]*\))", part[1:-1])]
    return [scalar_expression(annotation) or ""]


def respelled(annotation: str, spell: Callable[[str], str]) -> str:
    """The annotation with `spell` applied to each of its expressions."""
    if parts := tensor_parts(annotation):
        return parts[0] + spell(parts[1]) + spell(parts[2]) + parts[3]
    scalar = scalar_expression(annotation)
    return annotation if scalar is None else f"Sym({spell(scalar)})"


class Symbols:
    """Renumbers the size symbols of one graph by first use, and the devices of the run's kind."""

    def __init__(self, device: str, tells_indices_apart: bool = True) -> None:
        self._device, self._tells_indices_apart = device, tells_indices_apart
        self._indices: dict[str, int] = {}
        self._names: dict[str, dict[str, str]] = {}

    def rename(self, text: str) -> str:
        def new_name(match: re.Match[str]) -> str:
            family = self._names.setdefault(match[1], {})
            return family.setdefault(match[0], f"{match[1]}{len(family)}")

        return SYMBOL.sub(new_name, text)

    @property
    def seen(self) -> list[str]:
        """The symbols so far, under their old names."""
        return [old for family in self._names.values() for old in family]

    def device(self, name: str) -> str:
        """Empty for the run's own, which is the first of its kind."""
        kind, _, index = name.partition(":")
        if kind != self._device:
            return name
        is_counted = index and self._tells_indices_apart
        number = self._indices.setdefault(index, len(self._indices)) if is_counted else 0
        return f"{kind}:{number}" if number else ""

    def annotation(self, text: str) -> str:
        if parts := tensor_parts(text):
            text = "".join(parts[:3]) + self.device(parts[3])
        is_known = parts or scalar_expression(text) is not None
        return respelled(text, self.expression) if is_known else self.rename(text)

    def expression(self, text: str) -> str:
        return ordered_operands(self.rename(text))


@functools.lru_cache(maxsize=1024)
def ordered_operands(expression: str) -> str:
    if not SYMBOL.search(expression):
        return expression
    try:
        tree = _OrderOperands().visit(ast.parse(expression, mode="eval"))
        return re.sub(r" (\*+|/+) ", r"\1", ast.unparse(tree))
    except (SyntaxError, RecursionError, MemoryError):
        return expression


class _OrderOperands(ast.NodeTransformer):
    """Sorts operands, whose order in sympy would show the symbols' old names."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if isinstance(node.op, ast.Mult):
            factors = sorted(self._factors(node), key=_constants_first)
            product = factors[0]
            for factor in factors[1:]:
                product = ast.BinOp(product, ast.Mult(), factor)
            return product
        if isinstance(node.op, ast.Add | ast.Sub):
            terms = sorted(self._terms(node), key=_constants_last)
            negative, total = terms[0]
            total = ast.UnaryOp(ast.USub(), total) if negative else total
            for negative, term in terms[1:]:
                total = ast.BinOp(total, ast.Sub() if negative else ast.Add(), term)
            return total
        self.generic_visit(node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if ast.unparse(node.func) in ("Max", "Min"):
            node.args.sort(key=_constants_first)
        return node

    def _factors(self, node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return self._factors(node.left) + self._factors(node.right)
        return [self.visit(node)]

    def _terms(self, node: ast.expr, negative: bool = False) -> list[tuple[bool, ast.expr]]:
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub() as sign, left=left, right=right):
                flipped = negative != isinstance(sign, ast.Sub)
                return self._terms(left, negative) + self._terms(right, flipped)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._terms(operand, not negative)
        return [(negative, self.visit(node))]


def _constants_first(node: ast.expr) -> tuple[bool, str]:
    text = ast.unparse(node)
    return bool(SYMBOL.search(text)), text


def _constants_last(term: tuple[bool, ast.expr]) -> tuple[bool, bool, str]:
    symbolic, text = _constants_first(term[1])
    return not symbolic, term[0], text

"""A schema as pieces of text, and which parts of one the fuzzer cannot serve."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from harness._torch.ops.library import Schema, parse_schema
from harness.checks.contracts.schemas import obstacles
from harness.model.errors import DeclarationError

# By type, the source of the values to pass.
LITERALS = {
    "int": ("1", "2", "0", "-3"),
    "SymInt": ("1", "2", "0"),
    "float": ("0.5", "-2.0"),
    "bool": ("True", "False"),
    "str": ("'a'", "''"),
    "number": ("2", "0.5"),
    "ScalarType": ("torch.float32", "torch.int8"),
    "Device": ("torch.device('cpu')",),
    "Layout": ("torch.strided",),
    "MemoryFormat": ("torch.contiguous_format",),
}
_WRAPPED = re.compile(r"(Optional|List)\[(.*)\]")
_PIECE = re.compile(r"""(?:"[^"]*"|'[^']*'|\([^()]*\)|\[[^\[\]]*\]|[^,])+""")


@dataclass(frozen=True)
class Signature:
    arguments: tuple[str, ...]
    positional: int  # The rest are keyword-only.
    returns: str

    @classmethod
    def of(cls, schema: str) -> Signature:
        inside, returns = re.split(
            r"\)\s*->\s*(?![^()]*\)\s*\w)", schema[schema.index("(") + 1 :], maxsplit=1
        )
        pieces = [" ".join(each.split()) for each in _PIECE.findall(inside) if each.strip()]
        positional = pieces.index("*") if "*" in pieces else len(pieces)
        return cls(tuple(each for each in pieces if each != "*"), positional, returns.strip())

    def __str__(self) -> str:
        first, rest = self.arguments[: self.positional], self.arguments[self.positional :]
        return f"({', '.join([*first, *(['*', *rest] if rest else [])])}) -> {self.returns}"

    def replaced(self, index: int, *arguments: str) -> Signature:
        """The signature with these arguments, or with none, in the place of one."""
        listed = (*self.arguments[:index], *arguments, *self.arguments[index + 1 :])
        positional = self.positional + (len(arguments) - 1) * (index < self.positional)
        return Signature(listed, positional, self.returns)


@functools.cache
def parsed(schema: str) -> Schema:
    """Parses a schema. A name before the first bracket is ignored."""
    if not isinstance(schema, str) or "(" not in schema:
        raise DeclarationError(f'A schema looks like "(Tensor(a!) x) -> ()"; got {schema!r}.')
    try:
        return parse_schema("op" + schema[schema.index("(") :])
    except ValueError as error:
        raise DeclarationError(f"The schema {schema!r} does not parse: {error}") from None


def unwrap(type_name: str) -> tuple[str, str]:
    """Splits a type: `List[int]` gives ("List", "int"), and `int` gives ("", "int")."""
    match = _WRAPPED.fullmatch(type_name)
    return (match[1], match[2]) if match else ("", type_name)


def has_values(type_name: str) -> bool:
    """Whether there is something to pass other than None."""
    wrapper, inner = unwrap(type_name)
    return has_values(inner) if wrapper else inner == "Tensor" or inner in LITERALS


def kernel_obstacles(schema: str) -> list[str]:
    names = [argument.name for argument in parsed(schema).arguments]
    return [
        f"two arguments are named `{name}`" for name in sorted(set(names)) if names.count(name) > 1
    ]


def unsupported(schema: str) -> list[str]:
    """Why no program can be made for this schema. Empty if one can."""
    read = parsed(schema)
    found = kernel_obstacles(schema)
    found += [f"torch cannot functionalize it: {problem}" for *_, problem, _ in obstacles(read)]
    for argument in read.arguments:
        if not has_values(argument.real_type) and unwrap(argument.real_type)[0] != "Optional":
            found.append(f"no value can be made for `{argument.name}` ({argument.real_type})")
    if not read.mutated and not read.returns_nothing:
        found += [
            f"it returns {item.type}, and programs use only tensors"
            for item in read.returns
            if "Tensor" not in item.type
        ]
    if "Tensor" not in str(Signature.of(schema)):
        found.append("it has no tensor")
    return found

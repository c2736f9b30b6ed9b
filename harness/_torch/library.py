"""Schemas, and registering and finding ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

Op = OpOverload

BUILTIN_NAMESPACES = ("aten", "prim", "prims", "higher_order", "inductor", "profiler")

# A Library unregisters its ops when it is collected.
_LIBRARIES: list[torch.library.Library] = []

# A schema keeps defaults of these types as the numbers of C++ enums.
_ENUMS: dict[str, list[object]] = {
    "ScalarType": [
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16),
        *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128),
        *(torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
    ],
    "Layout": [torch.strided, torch.sparse_coo],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last],
}


@dataclass(frozen=True)
class Argument:
    name: str
    keyword_only: bool
    mutated: bool
    default: object


@dataclass(frozen=True)
class Schema:
    arguments: list[Argument]
    returns_nothing: bool


def parse_schema(text: str) -> Schema:
    """Raises ValueError with torch's own explanation."""
    try:
        return _read(torch._C.parse_schema(text))
    except (RuntimeError, IndexError) as error:
        raise ValueError(str(error).strip()) from None


def schema_of(op: Op) -> Schema:
    return _read(op._schema)


def _read(schema: torch.FunctionSchema) -> Schema:
    arguments = [
        Argument(
            argument.name,
            argument.kwarg_only,
            bool(argument.alias_info and argument.alias_info.is_write),
            _default(argument),
        )
        for argument in schema.arguments
    ]
    nothing = all(isinstance(item.type, torch.NoneType) for item in schema.returns)
    return Schema(arguments, nothing)


def _default(argument: Any) -> object:
    value = argument.default_value
    members = _ENUMS.get(str(argument.real_type).removeprefix("Optional[").removesuffix("]"), [])
    return members[value] if isinstance(value, int) and 0 <= value < len(members) else value


def is_free(namespace: str, name: str) -> bool:
    """Whether a custom op can be defined as `namespace::name`."""
    if namespace in BUILTIN_NAMESPACES or hasattr(type(torch.ops), namespace):
        return False
    holder = getattr(torch.ops, namespace)
    return isinstance(holder, torch._ops._OpNamespace) and find_op(f"{namespace}.{name}") is None


def register(
    namespace: str,
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any] | None,
) -> Op:
    """`name` may end in `.overload`. Raises ValueError if torch refuses."""
    library = torch.library.Library(namespace, "FRAGMENT")
    try:
        library.define(name + signature)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        op = find_op(f"{namespace}.{name}")
        if op is None:
            raise ValueError(f"torch.ops keeps the name {name!r} for itself")
        if fake is not None:
            torch.library.register_fake(op, fake, lib=library)
    except (RuntimeError, ValueError, AttributeError) as error:
        raise ValueError(str(error).strip()) from None
    _LIBRARIES.append(library)
    return op


def find_overloads(name: str) -> list[Op]:
    """The ops that `namespace.name` or `namespace.name.overload` stands for."""
    namespace, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace, None), base, None)
    if not isinstance(packet, OpOverloadPacket):
        return []
    return [getattr(packet, each) for each in packet.overloads() if overload in ("", each)]


def find_op(name: str) -> Op | None:
    overloads = find_overloads(name if name.count(".") > 1 else f"{name}.default")
    return overloads[0] if overloads else None


def name_of(op: object) -> str | None:
    """An op's name as graphs print it, or None if this is no op. A packet names no overload."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    return str(op) if isinstance(op, OpOverload | OpOverloadPacket) else None


def always_takes_v2(op: Op) -> bool:
    return any(tag.name in ("out", "inplace") for tag in op.tags)

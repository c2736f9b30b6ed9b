"""Schemas, and registering and finding ops."""

import functools
import re
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from harness.system.origins import Origin, origin_of_file, origin_of_module

Op = OpOverload
FOREACH = "torch._foreach_"  # How generated source starts the name of a list op.

BUILTIN_NAMESPACES = ("aten", "prim", "prims", "higher_order", "inductor", "profiler")
_REGISTERED_AT = re.compile(r"^debug: registered at (.*):\d+$", re.MULTILINE)
_TORCHS_SOURCES = re.compile(r"[/\\](aten[/\\]src[/\\]ATen|torch[/\\]csrc)[/\\]")
# torch's ops that wait for other ranks or streams, and so cannot be run an extra time.
_COORDINATING = re.compile(r"_?(c10d|dtensor)\w*|fsdp|symm_mem|streams")

# A Library unregisters its ops when it is collected.
_LIBRARIES: list[torch.library.Library] = []
# By file, line and name, the namespace that `op` chose. A second process must choose the same.
CHOSEN_NAMESPACES: dict[tuple[str, int, str], str] = {}
# What `register` was given.
KERNELS: dict[OpOverload, Callable[..., Any]] = {}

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
    default: object = field(hash=False)
    type: str
    real_type: str  # Tells SymInt and ScalarType from int.
    has_default: bool
    length: int | None  # Of a list such as `int[2]`.
    aliases: frozenset[str]


@dataclass(frozen=True)
class Return:
    type: str
    aliased: bool
    aliases: frozenset[str]


@dataclass(frozen=True)
class Schema:
    arguments: list[Argument]
    returns: list[Return]

    @property
    def returns_nothing(self) -> bool:
        return all(item.type == "NoneType" for item in self.returns)

    @property
    def mutated(self) -> list[str]:
        return [argument.name for argument in self.arguments if argument.mutated]

    def arrange(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Passes the named values by position as far as possible, as kernels get them."""
        args, kwargs = [], dict(values)
        for argument in self.arguments:
            if argument.keyword_only or argument.name not in kwargs:
                break
            args.append(kwargs.pop(argument.name))
        return tuple(args), kwargs


def parse_schema(text: str) -> Schema:
    """Parses a schema, or raises ValueError with torch's own explanation."""
    try:
        return _read(torch._C.parse_schema(text))
    except (RuntimeError, IndexError) as error:
        raise ValueError(str(error).strip()) from None


def schema_of(op: Op) -> Schema:
    return _read(op._schema)


def by_name(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in op._schema.arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: given[name] for name in names if name in given}


def _read(schema: torch.FunctionSchema) -> Schema:
    arguments = [
        Argument(
            argument.name,
            argument.kwarg_only,
            bool(argument.alias_info and argument.alias_info.is_write),
            _default(argument),
            str(argument.type),
            str(argument.real_type),
            argument.has_default_value(),
            argument.N,  # type: ignore[attr-defined]
            _aliases(argument),
        )
        for argument in schema.arguments
    ]
    returns = [
        Return(str(item.type), item.alias_info is not None, _aliases(item))
        for item in schema.returns
    ]
    return Schema(arguments, returns)


def _aliases(item: Any) -> frozenset[str]:
    return frozenset(item.alias_info.before_set if item.alias_info else ())


def signature_of(op: Op) -> str:
    """The schema from its first bracket on, in a form that parses again."""
    text = str(op._schema)
    return re.sub(r"\(\$\d+! -> \)", "!", text[text.index("(") :])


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
    tags: Sequence[torch.Tag] = (),
) -> Op:
    """Defines an op, whose `name` may end in `.overload`. Raises ValueError if torch refuses."""
    library = torch.library.Library(namespace, "FRAGMENT")
    try:
        library.define(name + signature, tags=tuple(tags))
        # Like a real kernel's, its work is hidden from autograd. Compiled code never sees it.
        library.impl(name, torch.no_grad()(kernel), "CompositeExplicitAutograd")
        op = find_op(f"{namespace}.{name}")
        if op is None:
            raise ValueError(f"torch.ops keeps the name {name!r} for itself")
        if fake is not None:
            torch.library.register_fake(op, fake, lib=library)
    except (RuntimeError, ValueError, AttributeError) as error:
        raise ValueError(str(error).strip()) from None
    _LIBRARIES.append(library)
    KERNELS[op] = kernel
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


def ops_in(namespace: str) -> list[str]:
    """The qualified names of the namespace's ops, sorted."""
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name for name in names if name.startswith(f"{namespace}::"))


def overloads_of(op: object) -> list[Op]:
    """What an op, a `custom_op` or a packet stands for. Empty for anything else."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def is_torchs(op: Op) -> bool:
    """Whether torch itself has registered the op. A namespace does not tell."""
    if op in KERNELS:
        return False
    return op.namespace in ("aten", "prim") or _is_registered_by_torch(op)


@functools.cache
def _is_registered_by_torch(op: Op) -> bool:
    if definition := torch._library.custom_ops._maybe_get_opdef(op.name()):
        return origin_of_module(getattr(definition._init_fn, "__module__", "")) is Origin.TORCH
    place = _REGISTERED_AT.search(torch._C._dispatch_dump(op.name()))
    file = place[1] if place else ""
    if file.endswith("library.py") or not re.search(r"\.\w+$", file):
        # Only torch's own helper was noted, so its kernels or its namespace have to tell.
        return op.namespace in BUILTIN_NAMESPACES or bool(_COORDINATING.fullmatch(op.namespace))
    return bool(_TORCHS_SOURCES.search(file)) or origin_of_file(file) is Origin.TORCH


def is_custom(op: Op) -> bool:
    return not is_torchs(op)


def is_opaque(op: Op) -> bool:
    """Whether the compiler knows only the op's schema and fake kernel, whoever registered it."""
    return op.namespace not in BUILTIN_NAMESPACES or is_custom(op)


def coordinates(op: Op) -> bool:
    return bool(_COORDINATING.fullmatch(op.namespace)) and is_torchs(op)


def has_registered_effect(op: Op) -> bool:
    from torch._higher_order_ops import effects

    if hasattr(effects, "_get_effect"):
        return effects._get_effect(op) is not None
    return op in vars(effects)["SIDE_EFFECTS"]


def is_tagged_random(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def is_composite(op: Op) -> bool:
    """Whether the compiler traces into the op's kernel, where it would otherwise call it."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def name_of(op: object) -> str | None:
    """An op's name as graphs print it, or None if this is no op. A packet names no overload."""
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    return str(op) if isinstance(op, OpOverload | OpOverloadPacket) else None


def always_takes_v2(op: Op) -> bool:
    return any(tag.name in ("out", "inplace") for tag in op.tags)


def reaches_out(code: types.CodeType) -> bool:
    """Returns whether it is torch's code that asks for other ranks, or that starts a compile."""
    is_such = code.co_name == "compile_wrapper" or code.co_filename.endswith("distributed_c10d.py")
    return is_such and origin_of_file(code.co_filename) is Origin.TORCH

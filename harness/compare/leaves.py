"""Finds the tensors and plain values inside any nesting of containers and objects."""

import argparse
import dataclasses
import enum
import functools
import inspect
import itertools
import threading
import types
import zlib
from collections import UserList, deque
from collections.abc import Iterator, Mapping, Sequence, Set

import numpy
import torch
from torch.nn.parameter import is_lazy

from harness._torch.tensors import is_plain, parts_of, waited
from harness.system.origins import origin_of_module

PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, enum.Enum)
# The classes of Python and torch that only hold data.
_RECORDS = (
    types.SimpleNamespace,
    threading.local,
    argparse.Namespace,
    torch.optim.Optimizer,
    torch.distributions.Distribution,
)
_DEEPEST = 32
_OPAQUE = "an object that raises when it is looked at"
_MODULE_INTERNALS = {*vars(torch.nn.Module()), "_is_torch_compile"}


@functools.lru_cache(maxsize=1024)
def is_under_test(owner: type) -> bool:
    return origin_of_module(owner.__module__).is_under_test


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Tests the real type. `isinstance` asks a proxy, which raises if it is dead or not set up."""
    return issubclass(type(value), kinds)


def _or_opaque(value: object) -> object:
    try:
        _ = value.__class__
    except Exception:  # That is the object's own code.
        return _OPAQUE
    return value


def children(value: object) -> dict[str, object] | None:
    """What a value holds, by the suffix that reaches it. None for a leaf."""
    if isinstance(value, PRIMITIVES):
        return None
    held = _contents(value)
    if isinstance(value, torch.Tensor) or held is not None:
        # Tensors also hang on tensors (`weight.scale`), on containers and on classes.
        known = {id(item) for item in (held or {}).values()}
        extra = {
            name: item
            for name, item in _attached(value).items()
            if id(item) not in known or is_a(item, PRIMITIVES)
        }
        held = {**_attributes(extra), **(held or {})} if extra else held
    return held


def _attached(value: object) -> Mapping[str, object]:
    owners = filter(is_under_test, type(value).__mro__[::-1])
    members = {name: item for owner in owners for name, item in vars(owner).items()}
    members.update(getattr(value, "__dict__", {}))
    if isinstance(value, torch.Tensor) and value.is_leaf:
        members["grad"] = value.grad
    found = {name: item for name, item in members.items() if is_a(item, torch.Tensor)}
    if isinstance(value, torch.Tensor) and is_under_test(type(value)) and is_plain(value):
        # A subclass that holds its own data has no `__tensor_flatten__` to name its metadata.
        own = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        return {**found, **own, "__class__.__name__": type(value).__name__}
    return found


def _contents(value: object) -> dict[str, object] | None:
    if isinstance(value, torch.Tensor):
        return None if is_plain(value) else _attributes(parts_of(value))
    if isinstance(value, torch.nn.Module):
        return _attributes(_module_members(value))
    if isinstance(value, Mapping):
        return {key_suffix(key, f" {at}"): item for at, (key, item) in enumerate(value.items())}
    if isinstance(value, list | tuple | deque | UserList):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if isinstance(value, set | frozenset):
        ordered = sorted(value, key=lambda item: repr(item) if _has_stable_repr(item) else "")
        return {f"{{{index}}}": item for index, item in enumerate(ordered)}
    return _attributes(_members(value)) if _is_data_object(value) else None


def walk(value: object, path: str) -> Iterator[tuple[str, object]]:
    """Every value inside `value`, containers included, with its path.

    What lies very deep, as in a linked list, is numbered, unless a shorter way leads to it.
    """
    seen: set[int] = set()
    deep: dict[int, object] = {}
    pending: deque[object] = deque()

    def visit(value: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
        value = waited(_or_opaque(value))
        yield path, value
        held = None if id(value) in seen else children(value)
        if held is None:
            return
        if depth == _DEEPEST:
            pending.extend([] if id(value) in deep else [value])
            deep[id(value)] = value
            return
        seen.add(id(value))
        for suffix, child in held.items():
            yield from visit(child, path + suffix, depth + 1)
        # A container counts again wherever it recurs; only cycles, and graphs of objects, are cut.
        if isinstance(value, Mapping | Sequence | Set | torch.Tensor):
            seen.remove(id(value))

    yield from visit(value, path, 0)
    for number in itertools.count():
        if not pending:
            return
        if id(found := pending.popleft()) not in seen:
            yield from visit(found, f"{path}.<object {number}>", 0)


def outermost(tensors: Mapping[str, object]) -> Iterator[str]:
    """Of the paths of tensors, in the order of a walk, those that are no subclass's parts."""
    inside = "\0"
    for path, tensor in tensors.items():
        if not path.startswith(inside):
            yield path
            inside = "\0" if as_tensor(tensor) is not None else f"{path}."


def as_tensor(value: object) -> torch.Tensor | None:
    """The value's memory as a plain tensor, if it has any."""
    if isinstance(value, torch.Tensor):
        return value if is_plain(value) else None
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        shareable = value.flags.writeable and all(stride >= 0 for stride in value.strides)
        return torch.from_numpy(value if shareable else value.copy())
    return None


def address(value: object) -> int:
    """Where the storage behind a tensor starts; 0 if there is none."""
    if isinstance(value, numpy.ndarray):
        return value.ctypes.data  # `as_tensor` may make a copy, whose address is soon reused.
    tensor = as_tensor(value)
    return 0 if tensor is None else tensor.untyped_storage().data_ptr()


def summary(value: object) -> int | float | complex | str:
    """What is compared of a value that is not a plain tensor: a number, or a description."""
    if isinstance(value, numpy.generic | numpy.ndarray):
        value = value.tolist()
    if isinstance(value, int | float | complex) and not isinstance(value, bool | enum.Enum):
        return value
    if isinstance(value, torch.Tensor):
        shape = "" if value.is_nested or is_lazy(value) else f"{list(value.shape)} "
        name = type(value).__name__ if is_under_test(type(value)) else "tensor"
        return f"a {shape}{value.dtype} {name} ({value.layout}, {value.device})"
    if isinstance(value, torch.Generator):
        return f"a generator in state {zlib.crc32(value.get_state().numpy().data):08x}"
    if isinstance(value, Mapping):
        return f"a mapping of {len(value)}"
    if isinstance(value, list | tuple | deque | UserList | set | frozenset):
        return f"a sequence of {len(value)}"
    if children(value) is None and " at 0x" not in repr(value):
        return repr(value)
    return f"a {type(value).__name__}"


def _attributes(members: Mapping[str, object]) -> dict[str, object]:
    return {f".{name}": member for name, member in members.items()}


def key_suffix(key: object, number: str = "") -> str:
    return f"[{key!r}]" if _has_stable_repr(key) else f"[<key{number}>]"


def _has_stable_repr(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(_has_stable_repr, key))
    return isinstance(key, (*PRIMITIVES, torch.dtype, torch.device))


def _module_members(module: torch.nn.Module) -> dict[str, object]:
    plain = {
        name: member
        for name, member in vars(module).items()
        if name not in _MODULE_INTERNALS and not name.startswith(("_dynamo", "_torchdynamo"))
    }
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
        **dict(module.named_children()),
        **plain,
    }


def _is_data_object(value: object) -> bool:
    if inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value):
        return False
    if isinstance(value, numpy.generic | numpy.ndarray):
        return False
    owner: type = type(value)
    return isinstance(value, _RECORDS) or dataclasses.is_dataclass(value) or is_under_test(owner)


def _members(value: object) -> dict[str, object]:
    slots = [
        name
        for owner in type(value).__mro__
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    ]
    present = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**present, **getattr(value, "__dict__", {})}

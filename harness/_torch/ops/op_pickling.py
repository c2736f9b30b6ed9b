"""Pickles ops: by name where the other process has them, and else with their Python functions."""

import inspect
import pickle
import types
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from harness._torch.ops import library
from harness._torch.ops.definitions import Definition, definition_of
from harness._torch.ops.library import Op

# In the receiving process, by name. The functions are replaced with each task.
_RECEIVED: dict[str, tuple["_Outline", Definition]] = {}
_KEPT: list[CustomOpDef] = []  # torch holds them weakly.


@dataclass(frozen=True)
class _Outline:
    """What is fixed once an op is registered."""

    name: str
    signature: str
    tags: tuple[str, ...]
    mutated: tuple[str, ...] | None  # For a `torch.library.custom_op`.
    has: tuple[str, ...]  # The fields of its `Definition`.
    has_effect: bool


def own_op_names() -> set[str]:
    names = torch._C._dispatch_get_all_op_names()
    return {name for name in names if not name.startswith("aten::")} - _RECEIVED.keys()


class OpSender:
    """Reduces ops for a pickler. Pickle it last: it adds those that code reaches as `torch.ops`."""

    def __init__(self, known: Set[str]) -> None:
        self._missing = own_op_names() - known
        self._words: set[str] = set()

    def reduce(self, value: object) -> tuple[Any, ...] | None:
        if isinstance(value, types.CodeType):
            self._words.update(value.co_names)
            for inner in filter(inspect.iscode, value.co_consts):
                self.reduce(inner)
        elif isinstance(value, CustomOpDef):
            return _first, ([value._opoverload],)
        elif isinstance(value, OpOverloadPacket):
            return _packet_of, (library.overloads_of(value),)
        elif isinstance(value, OpOverload):
            return self._reduce_op(value)
        return None

    def _reduce_op(self, op: Op) -> tuple[Any, ...]:
        if op.name() not in self._missing:
            return _named, (op.name(),)
        found = definition_of(op, None)
        if found.kernel is None:
            raise pickle.PicklingError(f"no import registers {op.name()}")
        outline = _Outline(
            op.name(),
            library.signature_of(op),
            tuple(tag.name for tag in op.tags),
            None if found.dispatch_key else tuple(library.schema_of(op).mutated),
            tuple(role for role, function in vars(found).items() if callable(function)),
            library.has_registered_effect(op),
        )
        # The functions come after the op, since they may call it.
        return _declare, (outline,), found, None, None, _implement

    def __reduce__(self) -> tuple[Any, ...]:
        parts = {name: name.replace("::", ".") for name in self._missing}
        reached = (each for each in parts.values() if set(each.split(".")[:2]) <= self._words)
        return list, (list(map(library.find_op, reached)),)


def _first(values: list[Op]) -> Op:
    return values[0]


def _packet_of(overloads: list[Op]) -> object:
    return overloads[0].overloadpacket


def _named(name: str) -> Op:
    if (op := library.find_op(name.replace("::", "."))) is None:
        raise LookupError(f"no import registers {name}")
    return op


def _declare(outline: _Outline) -> Op:
    name = outline.name
    if name in _RECEIVED:
        if _RECEIVED[name][0] != outline:
            raise LookupError(f"{name} has been registered in two ways")
        return _named(name)
    _RECEIVED[name] = outline, Definition()

    def latest(role: str) -> Any:
        if role not in outline.has:
            return None
        return lambda *args, **kwargs: getattr(_RECEIVED[name][1], role)(*args, **kwargs)

    tags = [getattr(torch.Tag, tag) for tag in outline.tags]
    if outline.mutated is None:
        namespace, _, rest = name.partition("::")
        library.register(namespace, rest, outline.signature, latest("kernel"), latest("fake"), tags)
    else:
        define: Callable[..., Any] = torch.library.custom_op
        options = {"mutates_args": outline.mutated, "schema": outline.signature, "tags": tags}
        _KEPT.append(define(name, latest("kernel"), **options))
        if "fake" in outline.has:
            _KEPT[-1].register_fake(latest("fake"))
    if "backward" in outline.has:
        context = latest("setup_context")
        torch.library.register_autograd(name, latest("backward"), setup_context=context)
    if outline.has_effect:
        from torch._higher_order_ops import effects

        effects._register_effectful_op(_named(name), effects._EffectType.ORDERED)
    return _named(name)


def _implement(op: Op, definition: Definition) -> None:
    _RECEIVED[op.name()] = _RECEIVED[op.name()][0], definition

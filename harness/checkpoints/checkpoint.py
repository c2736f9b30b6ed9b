"""`Checkpoint`: one call of a product or a kernel, described alike on both sides."""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.library import coordinates
from harness._torch.ops.products import Addend, in_plain_form, is_product
from harness._torch.tensors import is_plain


@dataclass(frozen=True)
class Checkpoint:
    name: str
    kind: Hashable  # The op, its scalars, and its operands' sizes.
    operands: dict[str, Tensor]  # By argument, or by its element: `caches[1]`.
    addend: Addend = field(default_factory=Addend)
    is_kernel: bool = False
    shared_writes: tuple[Tensor, ...] = ()  # The operands that it writes, and that are lent.
    layout: Hashable = ()  # The strides, offsets and sharing, which a kernel may read.
    is_collective: bool = False

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(each.dtype for each in self.operands.values())

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for calls that give the same result if their operands' values are equal."""
        return self.kind, self.dtypes, self.layout

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return tuple(map(_strides, self.operands.values()))


def is_checkpoint(call: Dispatched) -> bool:
    """Collectives are left to `Recording.takes`."""
    return is_product(call) or (call.facts.is_kernel and not coordinates(call.op))


def checkpoint_of(call: Dispatched, lent: Container[int]) -> Checkpoint | None:
    """Describes the call, unless it takes a tensor that is more than its bytes.

    `lent` are the addresses of the storages that both sides use.
    """
    is_kernel, is_collective = call.facts.is_kernel, coordinates(call.op)
    name, named, addend = (str(call.op), call.named, Addend()) if is_kernel else in_plain_form(call)
    operands: dict[str, Tensor] = {}
    first: dict[int, str] = {}
    layouts = []
    written = set(map(id, call.written))

    def describe(path: str, value: object) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(describe(f"{path}[{at}]", each) for at, each in enumerate(value))
        if not isinstance(value, Tensor):
            return _mark(getattr(value, "group_name", value) if is_collective else value)
        operands[path] = value
        if is_collective or not (is_kernel and is_plain(value) and value.numel()):
            return value.is_nested or value.shape, value.numel() > 0 or value.dtype, value.device
        address = value.untyped_storage().data_ptr()
        layouts.append((_strides(value), value.storage_offset(), first.setdefault(address, path)))
        is_shared_cache = id(value) in written and address in lent
        return value.shape, value.device, is_shared_cache and address

    kind = name, *(describe(*each) for each in named.items())
    if not all(map(is_bytes_alone, operands.values())):
        return None
    shared = tuple(x.detach() for x in call.written if x.untyped_storage().data_ptr() in lent)
    operands = {path: each for path, each in operands.items() if each.numel()}
    shared = shared if is_kernel else ()
    return Checkpoint(
        name, kind, operands, addend, is_kernel, shared, tuple(layouts), is_collective
    )


def _mark(value: object) -> Hashable:
    """Each side may make its own opaque object, so the address that it shows says nothing."""
    shows_address = type(value).__repr__ is object.__repr__
    return value if shows_address and isinstance(value, Hashable) else repr(value)


def is_bytes_alone(tensor: Tensor) -> bool:
    return is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(
        step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )

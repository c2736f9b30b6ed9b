"""A call of an op, frozen so that it can be made again on other memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness._torch.distributed import peers
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import Op, Schema, by_name, schema_of
from harness._torch.pytree import (
    leaves_by_path,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from harness._torch.tensors import is_plain, negated_view, version, waited
from harness.capture.function_op import FunctionOp
from harness.compare.memory import copy_into, equal
from harness.compare.snapshot import Snapshot, View, whole_elements
from harness.graphs.canonical import display_op_name
from harness.model.raising import users_code

Tensors = dict[str, torch.Tensor]  # By path: `out`, `caches[1]`.

GUARD_BYTE = 0x5A


class CannotFreezeError(Exception):
    """An argument is a tensor whose memory cannot be copied, such as a fake or a DTensor."""


@dataclass(frozen=True)
class TensorRef:
    """Stands for a strided tensor among a frozen call's arguments."""

    path: str


@dataclass(frozen=True)
class FrozenCall:
    op: Op | FunctionOp
    values: dict[str, object]  # The arguments that were passed, in the schema's order.
    memory: Snapshot
    attributes: dict[str, dict[str, object]]  # What hangs on the tensors, as `weight.scale` does.
    grads: tuple[str, ...] = ()  # The paths of those that require grad.
    autocast_dtype: torch.dtype | None = None

    @classmethod
    def of(cls, op: Op | FunctionOp, args: Args, kwargs: Kwargs) -> FrozenCall:
        """Freezes the call as it would be made now, with the grad mode and autocast."""
        tensors: Tensors = {}
        if isinstance(op, FunctionOp):
            if op.autograd_class and peers.world_size() > 1:
                raise CannotFreezeError("it may wait for other ranks")
            named = {**dict(zip(op.positional, args, strict=True)), **kwargs}
            values = {name: _take_leaves(value, name, tensors) for name, value in named.items()}
        else:
            named = by_name(op, args, kwargs)
            values = {name: _take_tensors(value, name, tensors) for name, value in named.items()}
        attributes = {path: dict(vars(tensor)) for path, tensor in tensors.items()}
        call = cls(op, values, Snapshot.of(tensors.items()), attributes)
        # An op that writes a parameter is an optimizer's, and runs with no gradients.
        is_update = any(tensors[x].requires_grad and tensors[x].is_leaf for x in call.mutated)
        grads = [p for p, each in tensors.items() if would_differentiate(each) and not is_update]
        is_cast = torch.is_autocast_enabled(call.device)
        autocast = torch.get_autocast_dtype(call.device) if is_cast else None
        return replace(call, grads=tuple(grads), autocast_dtype=autocast)

    def with_tensors(self, tensors: Tensors, values: dict[str, object] | None = None) -> FrozenCall:
        grads = tuple(path for path in self.grads if path in tensors)
        memory = Snapshot.of(tensors.items())
        return replace(self, values=values or self.values, memory=memory, grads=grads)

    def seen_writes(self) -> list[str]:
        """A function declares no writes, so one call has to show them."""
        if not isinstance(self.op, FunctionOp):
            return []
        tensors, written = self.tensors(), set()
        # It may write only where there are gradients to prepare, and only autograd minds a leaf.
        for path in self.grads if self.op.autograd_class else ():
            tensors[path] = _computed(tensors[path], tensors[path].clone().requires_grad_())
        versions = {path: version(each) for path, each in tensors.items()}
        args, kwargs = self.bind(tensors)
        with self.autocasting(), torch.set_grad_enabled(bool(self.op.autograd_class)), users_code():
            self.op(*args, **kwargs)
        after = Snapshot.of(tensors.items())
        for path, view in self.views.items():
            is_same = equal(self.memory.bytes(view), after.bytes(after.views[path]))
            if not is_same or version(tensors[path]) != versions[path]:
                written.add(argument_of(path))
        return sorted(written)

    def writing(self, names: list[str]) -> FrozenCall:
        op = replace(self.op, mutated=names) if isinstance(self.op, FunctionOp) else self.op
        return replace(self, op=op)

    @property
    def name(self) -> str:
        return (
            self.op.name() if isinstance(self.op, FunctionOp) else display_op_name(self.op.name())
        )

    @property
    def overload(self) -> Op:
        """The op, where it is known to be a registered one."""
        assert not isinstance(self.op, FunctionOp)
        return self.op

    @property
    def schema(self) -> Schema:
        return self.op.schema if isinstance(self.op, FunctionOp) else schema_of(self.op)

    @property
    def device(self) -> str:
        return "cuda" if any(x.device.type == "cuda" for x in self.views.values()) else "cpu"

    def autocasting(self) -> AbstractContextManager[object]:
        dtype = self.autocast_dtype
        return torch.autocast(self.device, dtype, cache_enabled=False) if dtype else nullcontext()

    def tracked(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """The tensors with a history where `grads` says so, and the leaves behind those."""
        tensors, leaves, mutated = dict(tensors), {}, self.mutated
        for path in (each for each in self.grads if not tensors[each].requires_grad):
            own = tensors[path]
            leaves[path] = (own.clone() if path in mutated else own.detach()).requires_grad_()
            tensors[path] = _computed(own, leaves[path]) if path in mutated else leaves[path]
            vars(tensors[path]).update(vars(own))
        return tensors, leaves

    @property
    def views(self) -> dict[str, View]:
        return self.memory.views

    @property
    def mutated(self) -> list[str]:
        """The paths of the tensors that the schema says are written."""
        names = self.schema.mutated
        return [path for path in self.views if argument_of(path) in names]

    def tensors(self) -> Tensors:
        """Makes fresh tensors that share memory as the first did. A part of a storage is a view."""
        copies: dict[int, torch.Tensor] = {}
        tensors = {}
        for path, view in self.views.items():
            if view.storage not in copies:
                original = self.memory.storage(view)
                copies[view.storage] = copy_into(
                    torch.empty_like(original, device=view.device), original
                )
            flat = whole_elements(copies[view.storage], view.dtype)
            base = torch.empty(0, dtype=view.dtype, device=view.device)
            if sum(other.storage == view.storage for other in self.views.values()) == 1 and (
                torch.Size(view.shape).numel() == len(flat)
            ):
                tensor = base.set_(flat.untyped_storage(), view.offset, view.shape, view.strides)
            else:
                base.set_(flat.untyped_storage())
                tensor = base.as_strided(view.shape, view.strides, view.offset)
            tensors[path] = self._dressed(tensor, path)
        return tensors

    def guarded_tensors(self) -> tuple[Tensors, dict[int, Guarded]]:
        """Makes fresh tensors, each with its own version counter, and the memory around them."""
        blocks: dict[int, Guarded] = {}
        tensors = {}
        with torch.inference_mode(False):
            for path, view in self.views.items():
                if view.storage not in blocks:
                    blocks[view.storage] = Guarded(self.memory.storage(view), view.device)
                tensor = torch.empty(0, dtype=view.dtype, device=view.device)
                tensor.set_(blocks[view.storage].storage, view.offset, view.shape, view.strides)
                tensors[path] = self._dressed(tensor, path)
        return tensors, blocks

    def _dressed(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        tensor = tensor.conj() if self.views[path].conjugated else tensor
        tensor = negated_view(tensor) if self.views[path].negated else tensor
        # The rest is torch's own bookkeeping, such as marks of dynamic sizes.
        own = {
            key: each for key, each in self.attributes.get(path, {}).items() if "dynamo" not in key
        }
        vars(tensor).update(own)
        return tensor

    def bind(self, tensors: Mapping[str, object]) -> tuple[Args, Kwargs]:
        return self.schema.arrange(fill(self.values, tensors.get))

    def __str__(self) -> str:
        def show(path: str) -> Verbatim:
            return Verbatim(_describe(self.views[path]) + " requires grad" * (path in self.grads))

        listed = [f"{name}={_short(fill(value, show))}" for name, value in self.values.items()]
        autocast = f" under autocast to {self.autocast_dtype}" if self.autocast_dtype else ""
        return f"{self.name}({', '.join(listed)}){autocast}"


class Guarded:
    """A copy of a storage between two margins, where a kernel's stray writes do no harm."""

    def __init__(self, original: torch.Tensor, device: torch.device) -> None:
        self.margin = min(max(len(original), 1 << 14), 1 << 20) // 512 * 512
        size = len(original) + 2 * self.margin
        self.block = torch.full((size,), GUARD_BYTE, dtype=torch.uint8, device=device)
        self.inside = copy_into(self.block[self.margin : -self.margin], original)
        # A storage of its own keeps the tensors' offsets, and torch's bounds checks, as they were.
        self.storage: Any = self.block.untyped_storage()[self.margin : size - self.margin]

    def holds(self, address: int) -> bool:
        return self.block.data_ptr() <= address < self.block.data_ptr() + len(self.block)


def argument_of(path: str) -> str:
    return re.split(r"[\[.]", path)[0]


def would_differentiate(*arguments: object) -> bool:
    tensors = (each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _computed(memory: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
    """The leaf's values in that memory, as a tensor that autograd allows writes to."""
    with torch.enable_grad():
        return memory.detach().copy_(leaf)


def fill(values: object, tensor_at: Callable[[str], object]) -> Any:
    """Puts a tensor in the place of each `TensorRef`."""

    def filled(value: object) -> object:
        if isinstance(value, TensorRef):
            return tensor_at(value.path)
        return value.clone() if isinstance(value, torch.Tensor) else value  # Sparse or quantized.

    return tree_map(filled, values, is_leaf=lambda each: isinstance(each, torch.Size))


def _take_leaves(value: object, name: str, tensors: Tensors) -> object:
    """Unlike an op, a function can tell a tuple from a list, and takes dicts."""
    leaves = leaves_by_path(value, name)
    if not any(isinstance(each, torch.Tensor | torch.SymInt) for each in leaves.values()):
        return value
    taken = [_take_tensors(each, path, tensors) for path, each in leaves.items()]
    return tree_unflatten(taken, tree_flatten(value)[1])


def _take_tensors(value: object, path: str, tensors: Tensors) -> object:
    if isinstance(value, list | tuple):
        return [_take_tensors(item, f"{path}[{at}]", tensors) for at, item in enumerate(value)]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise CannotFreezeError(f"`{path}` is symbolic")
    if not isinstance(value, torch.Tensor):
        return value
    if is_plain(value := waited(value)):
        tensors[path] = value
        return TensorRef(path)
    if type(value) is torch.Tensor and (value.is_quantized or value.layout != torch.strided):
        return value.detach().clone()
    raise CannotFreezeError(f"`{path}` is a {type(value).__name__} with no memory of its own")


class Verbatim(str):
    """Text that a container prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _describe(view: View) -> str:
    text = f"{str(view.dtype).removeprefix('torch.')}{list(view.shape)}"
    if not torch.empty_strided(view.shape, view.strides, device="meta").is_contiguous():
        text += f" strides {list(view.strides)}"
    return text + (f" offset {view.offset}" if view.offset else "")


def _short(value: object) -> str:
    text = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."

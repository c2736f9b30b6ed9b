"""A call of an op, frozen so that it can be made again on other memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import Op, by_name, schema_of
from harness._torch.pytree import tree_map
from harness._torch.tensors import is_plain, negated_view
from harness.compare.memory import copy_into
from harness.compare.snapshot import Snapshot, View, whole_elements
from harness.graphs.canonical import display_op_name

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
    op: Op
    values: dict[str, object]  # The arguments that were passed, in the schema's order.
    memory: Snapshot
    attributes: dict[str, dict[str, object]]  # What hangs on the tensors, as `weight.scale` does.

    @classmethod
    def of(cls, op: Op, args: Args, kwargs: Kwargs) -> FrozenCall:
        tensors: Tensors = {}
        named = by_name(op, args, kwargs)
        values = {name: _take_tensors(value, name, tensors) for name, value in named.items()}
        attributes = {path: dict(vars(tensor)) for path, tensor in tensors.items()}
        return cls(op, values, Snapshot.of(tensors.items()), attributes)

    def with_tensors(self, tensors: Tensors, values: dict[str, object] | None = None) -> FrozenCall:
        return replace(self, values=values or self.values, memory=Snapshot.of(tensors.items()))

    @property
    def name(self) -> str:
        return display_op_name(self.op.name())

    @property
    def views(self) -> dict[str, View]:
        return self.memory.views

    @property
    def mutated(self) -> list[str]:
        """The paths of the tensors that the schema says are written."""
        names = schema_of(self.op).mutated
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
        own = {key: each for key, each in self.attributes[path].items() if "dynamo" not in key}
        vars(tensor).update(own)
        return tensor

    def bind(self, tensors: Mapping[str, object]) -> tuple[Args, Kwargs]:
        return schema_of(self.op).arrange(fill(self.values, tensors.get))

    def __str__(self) -> str:
        def show(path: str) -> _Verbatim:
            return _Verbatim(_describe(self.views[path]))

        listed = [f"{name}={_short(fill(value, show))}" for name, value in self.values.items()]
        return f"{self.name}({', '.join(listed)})"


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
    return path.partition("[")[0]


def fill(values: object, tensor_at: Callable[[str], object]) -> Any:
    """Puts a tensor in the place of each `TensorRef`."""

    def filled(value: object) -> object:
        if isinstance(value, TensorRef):
            return tensor_at(value.path)
        return value.clone() if isinstance(value, torch.Tensor) else value  # Sparse or quantized.

    return tree_map(filled, values)


def _take_tensors(value: object, path: str, tensors: Tensors) -> object:
    if isinstance(value, list | tuple):
        return [_take_tensors(item, f"{path}[{at}]", tensors) for at, item in enumerate(value)]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise CannotFreezeError(f"`{path}` is symbolic")
    if not isinstance(value, torch.Tensor):
        return value
    if is_plain(value):
        tensors[path] = value
        return TensorRef(path)
    if type(value) is torch.Tensor and (value.is_quantized or value.layout != torch.strided):
        return value.detach().clone()
    raise CannotFreezeError(f"`{path}` is a {type(value).__name__} with no memory of its own")


class _Verbatim(str):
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

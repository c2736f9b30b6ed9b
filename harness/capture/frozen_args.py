"""`FrozenArgs`: a call's arguments as they were, to be made again on other memory.

The copies have the same offsets, strides and sharing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.pytree import map_leaves, tree_map
from harness._torch.tensors import (
    is_plain,
    is_wrapper,
    negated_view,
    parts_of,
    storage_bytes,
    taken_apart,
    waited,
)
from harness.compare.memory import copy_into, revived
from harness.compare.snapshot import Snapshot, View, whole_elements

Tensors = dict[str, torch.Tensor]  # By path: `out`, `caches[1]`.


GUARD_BYTE = 0x5A


class CannotFreezeError(Exception):
    """An argument is a tensor whose memory cannot be copied, such as a fake or a DTensor."""


@dataclass(frozen=True)
class TensorRef:
    """Stands for a strided tensor among a frozen call's arguments."""

    path: str


@dataclass(frozen=True)
class _Wrapper:
    """Stands for a tensor subclass that holds other tensors."""

    parts: dict[str, object]
    rebuild: Callable[[Mapping[str, object]], torch.Tensor]


@dataclass(frozen=True)
class Traits:
    """What a tensor is besides its memory."""

    kind: type
    attributes: dict[str, object]  # What hangs on it, as `weight.scale` does.
    is_inference: bool
    is_leaf: bool
    first_path: str  # Another than its own, if the very same tensor is passed twice.


@dataclass(frozen=True)
class FrozenArgs:
    """Copies of a call's arguments, from which new ones can be made any number of times."""

    values: dict[str, object]  # By name, with a `TensorRef` in the place of each strided tensor.
    memory: Snapshot
    traits: dict[str, Traits]
    grads: tuple[str, ...]  # The paths of the tensors that require grad.
    # By index, the storages that were not copied. Only `twins` can use them.
    lent: Mapping[int, torch.UntypedStorage]

    @property
    def views(self) -> dict[str, View]:
        return self.memory.views

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.memory.storages))

    def bytes_of(self, storage: int) -> torch.Tensor:
        if (lent := self.lent.get(storage)) is None:
            return self.memory.storages[storage]
        return torch.empty(0, dtype=torch.uint8, device=lent.device).set_(lent)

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
            is_alone = sum(other.storage == view.storage for other in self.views.values()) == 1
            if is_alone and torch.Size(view.shape).numel() == len(flat):
                tensor = _in_storage(flat.untyped_storage(), view)
            else:
                base = flat.new_empty(0).set_(flat.untyped_storage())
                tensor = base.as_strided(view.shape, view.strides, view.offset)
            tensors[path] = self._dressed(tensor, path)
        return tensors

    def guarded_tensors(self) -> tuple[Tensors, dict[int, Guarded]]:
        """Makes fresh tensors, each with its own version counter, and the memory around them."""
        with torch.inference_mode(False):
            views = {view.storage: view for view in self.views.values()}
            blocks = {at: Guarded(self.memory.storage(x), x.device) for at, x in views.items()}
        return self.tensors_in({at: each.storage for at, each in blocks.items()}), blocks

    def tensors_in(self, storages: Mapping[int, torch.UntypedStorage]) -> Tensors:
        """Makes the tensors on these storages, which stand for its own."""
        with torch.inference_mode(False):
            return {
                path: self._dressed(_in_storage(storages[view.storage], view), path)
                for path, view in self.views.items()
            }

    def twins(self) -> tuple[dict[str, object], Tensors]:
        """Makes arguments that autograd and subclasses cannot tell from the first ones.

        Returns them by name, and the leaf that takes the gradient of each that requires it.
        """
        storages = dict(self.lent)
        views = self.views
        made: Tensors = {}
        leaves: Tensors = {}

        def bare(path: str, value: Any) -> torch.Tensor:
            if isinstance(value, _Wrapper):
                return value.rebuild({n: twin(f"{path}.{n}", x) for n, x in value.parts.items()})
            if isinstance(value, torch.Tensor):
                return value.clone()
            view, kind = views[path], self.traits[path].kind
            if view.storage not in storages:
                memory = revived(self.memory.storage(view), view.device)
                storages[view.storage] = memory.untyped_storage()
            return self._dressed(_in_storage(storages[view.storage], view), path, kind)

        def twin(path: str, value: object) -> object:
            if not (traits := self.traits.get(path)):
                return value
            if traits.first_path == path:
                with torch.inference_mode(traits.is_inference):
                    made[path] = tensor = bare(path, value)
                    if path in self.grads:
                        leaves[path] = (
                            tensor if traits.is_leaf else tensor.detach()
                        ).requires_grad_()
                        if not traits.is_leaf:
                            made[path] = _Computed.apply(leaves[path], [tensor])  # type: ignore[no-untyped-call]
            return made[traits.first_path]

        return {name: map_leaves(twin, x, name) for name, x in self.values.items()}, leaves

    def _dressed(self, tensor: torch.Tensor, path: str, kind: type = torch.Tensor) -> torch.Tensor:
        view = self.memory.view(path)
        assert view
        tensor = tensor.conj() if view.conjugated else tensor
        tensor = negated_view(tensor) if view.negated else tensor
        if kind not in (torch.Tensor, torch.nn.Parameter):
            tensor = tensor.as_subclass(kind)
        # The rest is torch's own bookkeeping, such as marks of dynamic sizes.
        attributes = self.traits[path].attributes
        vars(tensor).update({key: each for key, each in attributes.items() if "dynamo" not in key})
        return tensor


def freeze(
    named: Mapping[str, object],
    takes_any_tensor: bool = False,
    lent: Mapping[int, torch.UntypedStorage] | None = None,
) -> FrozenArgs:
    """Copies the arguments. Only `twins` can make those again that need `takes_any_tensor`.

    `lent` gives, by its address, what stands for a storage in the place of a copy.
    """
    tensors: Tensors = {}
    traits: dict[str, Traits] = {}
    first: dict[int, tuple[str, object]] = {}  # It holds each tensor, so no id is used twice.
    grads = []

    def take(path: str, value: object, is_part: bool = False) -> object:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise CannotFreezeError(f"`{path}` is symbolic")
        if not isinstance(value := waited(value), torch.Tensor):
            return value
        attributes = dict(vars(value)) if is_plain(value) else {}
        first_path = first.setdefault(id(value), (path, value))[0]
        traits[path] = Traits(
            type(value), attributes, value.is_inference(), value.is_leaf, first_path
        )
        if value.requires_grad and not is_part:
            grads.append(path)
        if is_plain(value):
            tensors[path] = value
            return TensorRef(path)
        if takes_any_tensor and is_wrapper(value):
            (parts, rebuild), compared = taken_apart(value), parts_of(value)
            # Its other parts are caches.
            taken = {n: take(f"{path}.{n}", x, True) for n, x in parts.items() if n in compared}
            return _Wrapper(parts | taken, rebuild)
        has_own_form = takes_any_tensor or value.is_quantized or value.layout != torch.strided
        if has_own_form and type(value) in (torch.Tensor, torch.nn.Parameter):
            return value.detach().clone()
        raise CannotFreezeError(f"`{path}` is a {type(value).__name__} with no memory of its own")

    values = {name: map_leaves(take, value, name) for name, value in named.items()}
    memory, standing = Snapshot.of(tensors.items(), lent or ()), {}
    for path, view in memory.views.items():
        if not view.fits(own := storage_bytes(tensors[path])):
            raise CannotFreezeError(f"the storage of `{path}` has been freed")
        if lent and own.data_ptr() in lent:
            standing[view.storage] = lent[own.data_ptr()]
    return FrozenArgs(values, memory, traits, tuple(grads), standing)


def _in_storage(storage: torch.UntypedStorage, view: View) -> torch.Tensor:
    tensor = torch.empty(0, dtype=view.dtype, device=view.device)
    return tensor.set_(storage, view.offset, view.shape, view.strides)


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


def with_tensors(values: object, tensor_at: Callable[[str], object]) -> Any:
    """Puts a tensor in the place of each `TensorRef`."""

    def filled(value: object) -> object:
        if isinstance(value, TensorRef):
            return tensor_at(value.path)
        return value.clone() if isinstance(value, torch.Tensor) else value  # Sparse or quantized.

    return tree_map(filled, values, is_leaf=lambda each: isinstance(each, torch.Size))


class _Computed(torch.autograd.Function):
    """Gives a tensor a history and leaves it in its memory, so that a graph may write to it."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, held: Sequence[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return held[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None

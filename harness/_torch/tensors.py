"""Tensors as bytes."""

import functools
import gc
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_T = TypeVar("_T")
_MARKS = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices")

_plain_by_keys: dict[int, bool] = {}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a strided view of a storage that can be read."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    if keys not in _plain_by_keys:  # They decide it, and it is asked for each operand of each op.
        _plain_by_keys[keys] = _is_plain(tensor)
    return _plain_by_keys[keys]


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
        and not tensor._is_zerotensor()  # It has no memory. Some formulas return one.
    )


def parts_of(tensor: torch.Tensor) -> dict[str, object]:
    """What a tensor that is not plain consists of."""
    if torch.nn.parameter.is_lazy(tensor):
        return {}
    if tensor.layout == torch.jagged:  # Its other parts are caches, which eager fills as it goes.
        jagged: Any = tensor
        return {name: getattr(jagged, name) for name in ("_values", "_offsets", "_lengths")}
    if is_dtensor(tensor):
        names: Any = "_local_tensor", "placements", "device_mesh"
        parts = {name: getattr(tensor, name) for name in names}
        return parts | {name: repr(parts[name]) for name in names[1:]}
    if is_traceable_wrapper_subclass(tensor):
        names, metadata = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        return {**parts, "__tensor_flatten__()[1]": metadata}
    if tensor.is_nested:
        return {"unbind()": tensor.unbind()}
    if tensor.is_meta:
        return {}
    if tensor.is_quantized:
        return {"dequantize()": tensor.dequantize()}
    if tensor.layout != torch.strided:
        return {"to_dense()": tensor.detach().to_dense()}
    return {"tolist()": [element.item() for element in tensor.flatten()]}


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The whole storage behind a tensor, not copied. Writing to it moves no version counter."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@functools.cache
def collector_loses_storages() -> bool:
    """Returns whether Python's collector clears weak references to a storage that is in use.

    On torch 2.8 it does, if garbage holds the storage's object.
    """
    with torch.utils._mode_utils.no_dispatch():
        tensor = torch.empty(1, device="cpu")
    garbage: list[object] = [tensor.untyped_storage()]
    garbage.append(garbage)
    held = weakref.ref(garbage[0])
    del garbage
    gc.collect(1)
    return held() is None


@contextmanager
def storages_kept() -> Iterator[None]:
    """Pauses the collector, where it would lose them."""
    pauses = gc.isenabled() and collector_loses_storages()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


def fill_with_zeros(tensor: torch.Tensor) -> None:
    memory = storage_bytes(tensor)
    is_mostly_gaps = len(memory) > max(1 << 30, 1024 * tensor.numel())
    (tensor if is_mostly_gaps else memory).zero_()


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def is_marked_dynamic(value: object) -> bool:
    return isinstance(value, torch.Tensor) and any(getattr(value, mark, None) for mark in _MARKS)


def marked_dimensions(tensor: torch.Tensor) -> set[int]:
    return {dimension for mark in _MARKS for dimension in getattr(tensor, mark, ())}


def holders(tensor: torch.Tensor) -> int:
    """A number that grows when something takes hold of the tensor or of its storage."""
    of_storage: int = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return sys.getrefcount(tensor) + of_storage + int(tensor._use_count())  # type: ignore[attr-defined]


def with_parts(
    tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """A wrapper subclass like this one, in which `change` has replaced each plain tensor."""
    if not is_wrapper(tensor := waited(tensor)):
        return change(tensor)
    parts, rebuild = taken_apart(tensor)
    return rebuild(
        {n: with_parts(x, change) if isinstance(x, torch.Tensor) else x for n, x in parts.items()}
    )


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def forget_meshes() -> None:
    """DTensor's caches hand out an equal mesh of an earlier run, on which AOTAutograd crashes."""
    if "torch.distributed.tensor" in sys.modules:
        debug = importlib.import_module("torch.distributed.tensor.debug")
        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()


def is_replicated(tensor: Any) -> bool:
    """Whether its values must be equal on several ranks."""
    return is_dtensor(tensor) and not all(each.is_shard() for each in tensor.placements)


def as_tangent(tensor: Any) -> torch.Tensor:
    """The gradient that comes back for a partial sum is replicated, as AOTAutograd assumes."""
    tangent: torch.Tensor = tensor.__coerce_tangent_metadata__() if is_dtensor(tensor) else tensor
    return tangent


def waited(value: _T) -> _T:
    """Returns a functional collective's result as the tensor that any use of it sees."""
    is_async = type(value).__name__ == "AsyncCollectiveTensor"
    result: _T = _Wait.apply(value) if is_async else value  # type: ignore[no-untyped-call]
    return result


class _Wait(torch.autograd.Function):
    """On torch 2.8, no gradient goes back through `wait_tensor` itself."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor) -> Any:
        return torch.ops._c10d_functional.wait_tensor(value).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads


def is_wrapper(tensor: torch.Tensor) -> bool:
    return is_traceable_wrapper_subclass(tensor)


def taken_apart(wrapper: Any) -> tuple[dict[str, object], Callable[[Any], torch.Tensor]]:
    """A wrapper subclass's parts, and a function that makes one like it from others."""
    names, context = wrapper.__tensor_flatten__()
    rebuild, layout = type(wrapper).__tensor_unflatten__, (wrapper.shape, wrapper.stride())
    return {x: getattr(wrapper, x) for x in names}, lambda parts: rebuild(parts, context, *layout)


def kernel_keys(op: Any, *arguments: object) -> Any:
    """The dispatch keys that lead straight to the op's kernel."""
    select = torch._C.DispatchKey.BackendSelect
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for leaf in torch.utils._pytree.tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor):
            keys = keys | torch._C._dispatch_keys(leaf)
    keys = keys & torch._C._dispatch_keyset_full_after(select)
    return keys.add(select) if op.has_kernel_for_dispatch_key(select) else keys


def detached(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else value

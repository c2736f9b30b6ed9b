"""Tensors as bytes."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from harness._torch.ops.library import BUILTIN_NAMESPACES

_ALLOCATORS = re.compile("(new_)?empty(_like|_permuted|_strided)?")
_MARKS = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a strided view of a storage that can be read."""
    return (
        not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def parts_of(tensor: torch.Tensor) -> dict[str, object]:
    """What a tensor that is not plain consists of."""
    if torch.nn.parameter.is_lazy(tensor):
        return {}
    if is_traceable_wrapper_subclass(tensor):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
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


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def is_marked_dynamic(value: object) -> bool:
    return isinstance(value, torch.Tensor) and any(getattr(value, mark, None) for mark in _MARKS)


class FillEmpty(TorchDispatchMode):
    """Calls `fill` on what `torch.empty` and its kin return, inside custom ops' kernels too."""

    supports_higher_order_operators = True

    def __init__(self, fill: Callable[[torch.Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fill = fill

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in BUILTIN_NAMESPACES and not types:
            # A mode is off while it handles a call, so enter it again and step below it.
            with self:
                return func.redispatch(kernel_keys(func, args, kwargs), *args, **kwargs)
        result = func(*args, **kwargs)
        if func.namespace == "aten" and _ALLOCATORS.fullmatch(func._opname) and is_plain(result):
            self._fill(result)
        return result


def kernel_keys(op: Any, *arguments: object) -> Any:
    """The dispatch keys that lead straight to the op's kernel."""
    select = torch._C.DispatchKey.BackendSelect
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for leaf in torch.utils._pytree.tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor):
            keys = keys | torch._C._dispatch_keys(leaf)
    keys = keys & torch._C._dispatch_keyset_full_after(select)
    return keys.add(select) if op.has_kernel_for_dispatch_key(select) else keys

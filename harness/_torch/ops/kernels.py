"""Watches which memory the kernels of custom ops receive."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.ops.library import Op, schema_of
from harness._torch.pytree import leaves_by_path
from harness._torch.tensors import is_plain

# Every call passes this key just before its kernel, from Python or C++, in inference mode too.
_KEY = torch._C.DispatchKey.BackendSelect
# An op with a kernel of its own at that key takes no tensors; a composite op is only its parts.
_NOT_WATCHED = (_KEY, torch._C.DispatchKey.CompositeImplicitAutograd)


@dataclass(frozen=True)
class KernelArg:
    """One tensor that a kernel received."""

    op: str
    argument: str
    mutated: bool
    storage_address: int
    nbytes: int


@contextmanager
def watching(ops: Iterable[Op]) -> Iterator[list[KernelArg]]:
    received: list[KernelArg] = []
    running: list[Op] = []

    def watcher(op: Op) -> Callable[..., Any]:
        def watch(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not running:  # What one kernel hands another is not the compiler's doing.
                received.extend(_tensors(op, args, kwargs))
            running.append(op)
            try:
                below = keys & torch._C._dispatch_keyset_full_after(_KEY)
                return op.redispatch(below, *args, **kwargs)
            finally:
                running.pop()

        return watch

    libraries = []
    try:
        for op in ops:
            if not any(map(op.has_kernel_for_dispatch_key, _NOT_WATCHED)):
                libraries.append(torch.library.Library(op.namespace, "IMPL"))
                libraries[-1].impl(op, watcher(op), _KEY.name, with_keyset=True)
        yield received
    finally:
        for library in libraries:
            library._destroy()


def _tensors(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[KernelArg]:
    for position, argument in enumerate(schema_of(op).arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        for name, tensor in leaves_by_path(value, argument.name).items():
            if isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.numel():
                address = tensor.untyped_storage().data_ptr()
                nbytes = tensor.numel() * tensor.element_size()
                yield KernelArg(str(op), name, argument.mutated, address, nbytes)

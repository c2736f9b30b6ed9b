"""Stands between the dispatcher and the kernels of custom ops."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import Op, schema_of
from harness._torch.pytree import leaves_by_path
from harness._torch.tensors import is_plain
from harness.model.raising import run_hook

# Every call passes this key just before its kernel, from Python or C++, in inference mode too.
_KEY = torch._C.DispatchKey.BackendSelect
# An op with a kernel of its own at that key takes no tensors; a composite op is only its parts.
_NOT_WATCHED = (_KEY, torch._C.DispatchKey.CompositeImplicitAutograd)

Run = Callable[[Args, Kwargs], Any]
AroundKernel = Callable[[Op, Run, Args, Kwargs], Any]
_arounds: dict[Op, list[AroundKernel]] = {}
_running: list[Op] = []


@dataclass(frozen=True)
class KernelArg:
    """One tensor that a kernel received."""

    op: str
    argument: str
    mutated: bool
    storage_address: int
    nbytes: int


def can_be_watched(op: Op) -> bool:
    return op in _arounds or not any(map(op.has_kernel_for_dispatch_key, _NOT_WATCHED))


@contextmanager
def around_kernels(ops: Iterable[Op], around: AroundKernel) -> Iterator[None]:
    """Calls `around` in the place of these ops' kernels, in compiled code too."""
    with ExitStack() as undo:
        for op in filter(can_be_watched, ops):
            if op not in _arounds:
                library = torch.library.Library(op.namespace, "IMPL")
                library.impl(op, functools.partial(_enter, op), _KEY.name, with_keyset=True)
                undo.callback(library._destroy)
                undo.callback(_arounds.pop, op)
            _arounds.setdefault(op, []).append(around)
            undo.callback(_arounds[op].pop)
        yield


def _hooked(around: AroundKernel, op: Op, below: Run, args: Args, kwargs: Kwargs) -> Any:
    return run_hook(lambda run: around(op, run, args, kwargs), below)


def _enter(op: Op, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    def below(args: Args, kwargs: Kwargs) -> Any:
        return op.redispatch(keys & torch._C._dispatch_keyset_full_after(_KEY), *args, **kwargs)

    # What one kernel hands another, and what runs during a compile, is not the compiled call's.
    if _running or torch._guards.TracingContext.try_get():
        return below(args, kwargs)
    run: Run = below
    for around in _arounds[op]:
        run = functools.partial(_hooked, around, op, run)
    _running.append(op)
    try:
        return run(args, kwargs)
    finally:
        _running.pop()


@contextmanager
def watching(ops: Iterable[Op]) -> Iterator[list[KernelArg]]:
    received: list[KernelArg] = []

    def watch(op: Op, run: Run, args: Args, kwargs: Kwargs) -> Any:
        received.extend(_tensors(op, args, kwargs))
        return run(args, kwargs)

    with around_kernels(ops, watch):
        yield received


def _tensors(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[KernelArg]:
    for position, argument in enumerate(schema_of(op).arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        for name, tensor in leaves_by_path(value, argument.name).items():
            if isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.numel():
                address = tensor.untyped_storage().data_ptr()
                nbytes = tensor.numel() * tensor.element_size()
                yield KernelArg(str(op), name, argument.mutated, address, nbytes)

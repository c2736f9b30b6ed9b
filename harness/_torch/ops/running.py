"""The ways in which torch runs an op: for real, on fake tensors, and functionalized."""

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import Op, is_composite
from harness._torch.tensors import kernel_keys
from harness.system.threads import ignoring_warnings

# A size, or a sympy expression if it depends on the data.
Size = Any


@dataclass(frozen=True)
class Promised:
    """What a fake kernel says of one tensor."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None
    dtype: torch.dtype
    device: torch.device


class Unknown:
    """A fake kernel's number that depends on the data."""


def run_kernel(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Runs the kernel itself, since torch's wrappers keep its writes off the version counters."""
    keys = kernel_keys(op, args, kwargs)
    key = keys.highestPriorityTypeId()
    with torch.no_grad():
        if is_composite(op) or not _has_kernel(op, key) or _casts_arguments(op):
            return op(*args, **kwargs)
        return op.redispatch(keys, *args, **kwargs)


def _casts_arguments(op: Op) -> bool:
    keys = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
    active = (key for device, key in keys.items() if torch.is_autocast_enabled(device))
    return any(map(op.has_kernel_for_dispatch_key, active))


def has_vmap_rule(op: Op) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.FuncTorchBatched))


def _has_kernel(op: Op, key: Any) -> bool:
    shared = torch._C.DispatchKey.CompositeExplicitAutograd
    return any(map(op.has_kernel_for_dispatch_key, (key, shared)))


def run_fake(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """The fake kernel's result, with `Promised` for tensors. Raises what the fake kernel raises."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv())
    fake = functools.partial(mode.from_tensor, static_shapes=True)
    # A fake mode sets flags of the whole process, as that of another thread's compile does.
    with compile_lock, _quiet():
        args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        with torch.no_grad(), enable_python_dispatcher(), mode:
            return tree_map(_promise, op(*args, **kwargs))


def _promise(value: object) -> object:
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return Unknown()
    if not isinstance(value, torch.Tensor):
        return value
    has_strides = value.layout == torch.strided
    strides = tuple(map(_size, value.stride())) if has_strides else None
    return Promised(tuple(map(_size, value.shape)), strides, value.dtype, value.device)


def _size(size: Any) -> Size:
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else size.node.expr
    return size


def has_own_fake(op: Op) -> bool:
    """Whether a fake kernel is registered. Without one, torch may still trace the real kernel."""
    definition = torch._library.custom_ops._maybe_get_opdef(op.name())
    if definition is not None:
        return definition._abstract_fn is not None
    entry = torch._library.simple_registry.singleton.find(op.name())
    meta = torch._C.DispatchKey.Meta
    return entry.fake_impl.kernel is not None or op.has_kernel_for_dispatch_key(meta)


def is_unsupported_by_fakes(error: BaseException) -> bool:
    return isinstance(error, UnsupportedOperatorException)


def functionalizes(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether torch functionalizes the call. It is tried, since that changes between versions."""
    try:
        with _quiet(), torch.no_grad():
            dispatch_functionalize(lambda *inner: op(*inner[0], **inner[1]))(args, kwargs)
    except Exception:
        return False
    return True


def opcheck_complaints(op: Op, args: Args, kwargs: Kwargs, tests: list[str]) -> Iterator[str]:
    """What `opcheck` finds wrong. Its own crashes, as on fp8, are left out."""
    with _quiet(), torch.no_grad():
        results = torch.library.opcheck(op, args, kwargs, test_utils=tests, raise_exception=False)
    for text in map(str, results.values()):
        if "When comparing the output" in text or "alias" in text:
            yield " ".join(text.split())


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides this work from the harness's modes, and torch's log of the errors that it looks for."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()
    logger.addFilter(is_anothers := lambda record: record.thread != thread)
    try:
        with _disable_current_modes(), ignoring_warnings():
            yield
    finally:
        logger.removeFilter(is_anothers)

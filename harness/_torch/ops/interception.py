"""Sees the calls that Python code makes to ops."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dynamo.decorators import skip
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import _disable_current_modes

from harness._torch.ops.library import Op
from harness._torch.patches import Patch
from harness.model.raising import run_hook

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Gets the op, its arguments and a function that makes the call, and returns the call's result.
AroundOp = Callable[[Op, Args, Kwargs, Callable[[], Any]], Any]


@contextmanager
def intercepting(wanted: Callable[[Op], bool], around: AroundOp) -> Iterator[None]:
    """Calls `around` in the place of each op that is `wanted`.

    A dispatch mode would miss composite ops, freeze version counters and make Dynamo skip the
    caller's frames. A kernel per op would miss the ops that are registered later.
    """
    call_overload, call_packet = OpOverload.__call__, OpOverloadPacket.__call__

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def report(op: Op | None, call: Any, target: Any, args: Args, kwargs: Kwargs) -> Any:
        op = op or chosen_overload(target, args, kwargs)
        if op is None or not wanted(op):
            return call(target, *args, **kwargs)
        hook = functools.partial(around, op, args, kwargs)
        return run_hook(hook, lambda: call(target, *args, **kwargs))

    @skip
    def overload(self: Op, /, *args: Any, **kwargs: Any) -> Any:
        if self.namespace == "aten":
            return call_overload(self, *args, **kwargs)
        return report(self, call_overload, self, args, kwargs)

    @skip
    def packet(self: OpOverloadPacket, /, *args: Any, **kwargs: Any) -> Any:
        if self._qualified_op_name.startswith("aten::"):
            return call_packet(self, *args, **kwargs)
        return report(None, call_packet, self, args, kwargs)

    with Patch.OVERLOAD.replace(overload), Patch.PACKET.replace(packet):
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Keeps the harness's own tensor work out of whatever the user is tracing."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def without_modes() -> AbstractContextManager[object]:
    modes_off: AbstractContextManager[object] = _disable_current_modes()
    return modes_off


def chosen_overload(packet: Any, args: Args, kwargs: Kwargs) -> Op | None:
    """The overload that the arguments fit, if there is one."""
    names = packet.overloads()
    try:
        if len(names) > 1:
            names = [torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)]
    except RuntimeError:
        return None
    op: Op = getattr(packet, names[0])
    return op

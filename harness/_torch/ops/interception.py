"""Sees the calls that Python code makes to ops."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dynamo.decorators import skip
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from harness._torch.ops.library import Op, is_composite
from harness._torch.patches import Patch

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
        return around(op, args, kwargs, lambda: call(target, *args, **kwargs))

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


class Recording(TorchDispatchMode):
    """Tells `see` of each op that runs, built-in ones too, with its arguments and its result."""

    supports_higher_order_operators = True

    def __init__(self, see: Callable[[Op, Args, Kwargs, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._see = see

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and is_composite(func):
            with self:  # Outside inference mode, autograd has taken these apart already.
                # Not `decompose`, whose Python forms copy where eager returns its argument.
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs)
        self._see(func, args, kwargs, result)
        return result

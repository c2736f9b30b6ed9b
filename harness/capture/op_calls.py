"""`OpCalls`: freezes the distinct calls that some code makes to custom ops and Functions."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

import torch
from torch.autograd.graph import Node

from harness._torch.autograd import FunctionClass, intercepting_functions
from harness._torch.ops.interception import Args, Kwargs, intercepting
from harness._torch.ops.library import Op, by_name, coordinates
from harness._torch.pytree import plain_tensors, tree_leaves
from harness._torch.tensors import is_plain
from harness.capture.frozen_args import CannotFreezeError
from harness.capture.frozen_call import FrozenCall, would_differentiate
from harness.capture.function_op import FunctionOp

AnyOp = Op | FunctionOp
# Gets a call, a function that makes it, and for an autograd Function its node.
AroundCall = Callable[[AnyOp, Args, Kwargs, Callable[[], Any], Node | None], Any]


class Detail(IntEnum):
    """What tells two calls of one op apart. Each also has all that the one before it has."""

    OP = auto()
    KIND = auto()  # Dtypes, ranks, flags, and which numbers are zero.
    LAYOUT = auto()  # Sizes, strides and integers.
    EXACT = auto()  # Offsets and floats.


def call_key(op: AnyOp, args: Args, kwargs: Kwargs, detail: Detail) -> str:
    """Returns a text that is equal for alike calls, in other processes too."""
    if detail is Detail.OP:
        return op.name()
    values = tree_leaves(
        [args, kwargs] if isinstance(op, FunctionOp) else by_name(op, args, kwargs)
    )
    autocast = [each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    values += [would_differentiate(values), *map(torch.get_autocast_dtype, autocast)]
    return f"{op.name()} {[_mark(each, detail) for each in values]}"


def _mark(value: object, detail: Detail) -> object:
    if isinstance(value, torch.Tensor) and is_plain(value):
        offset = value.storage_offset()
        kind = value.dtype, value.device.type, value.dim(), value.is_contiguous()
        layout = (
            tuple(value.shape),
            value.stride(),
            offset if detail is Detail.EXACT else not offset,
        )
        return kind if detail is Detail.KIND else (kind, layout)
    if isinstance(value, torch.Size):
        return [_mark(size, detail) for size in value]
    if type(value) in (int, float):
        return (
            value
            if detail >= (Detail.LAYOUT if type(value) is int else Detail.EXACT)
            else value == 0
        )
    return value if isinstance(value, str | bool | torch.dtype | None) else type(value).__name__


@dataclass
class OpCalls:
    detail: Detail = Detail.EXACT
    most: float = math.inf
    most_bytes: float = math.inf  # Of one call's arguments.
    calls: dict[str, FrozenCall] = field(default_factory=dict)  # By key, until they are taken.
    left_out: dict[str, str] = field(default_factory=dict)  # By op, why a call is not among them.
    _taken: set[str] = field(default_factory=set)

    def see(self, op: AnyOp, args: Args, kwargs: Kwargs) -> str:
        """Keeps a call that is about to be made, if it is new. Returns its key."""
        key = call_key(op, args, kwargs, self.detail)
        is_new = key not in self.calls and key not in self._taken and len(self.calls) < self.most
        if is_new and (call := self.freeze(op, args, kwargs)):
            self.calls[key] = call
        return key

    def freeze(self, op: AnyOp, args: Args, kwargs: Kwargs) -> FrozenCall | None:
        """Freezes a call without keeping it, or notes why it cannot be made again."""
        sizes = (each.untyped_storage().nbytes() for each in plain_tensors([args, kwargs]))
        try:
            if not isinstance(op, FunctionOp) and coordinates(op):
                raise CannotFreezeError("it waits for other ranks or streams")
            if sum(sizes) > self.most_bytes:
                raise CannotFreezeError(f"its arguments take over {int(self.most_bytes) >> 20} MB")
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise CannotFreezeError("it was made during a CUDA graph capture")
            return FrozenCall.of(op, args, kwargs)
        except CannotFreezeError as error:
            self.left_out[op.name()] = str(error)
            return None

    def take(self) -> list[FrozenCall]:
        """Hands over the calls so far. Those like them are not kept again."""
        calls, self.calls = self.calls, {}
        self._taken.update(calls)
        return list(calls.values())


@contextmanager
def intercepting_calls(
    ops: Callable[[Op], bool], functions: Callable[[FunctionClass], bool], around: AroundCall
) -> Iterator[None]:
    """Calls `around` in the place of each wanted op and Function that Python code calls."""

    def forward(function: FunctionClass, args: Args, proceed: Callable[[], Any], node: Node) -> Any:
        return around(FunctionOp.of(function, len(args), ()), args, {}, proceed, node)

    with (
        intercepting(
            ops, lambda op, args, kwargs, proceed: around(op, args, kwargs, proceed, None)
        ),
        intercepting_functions(functions, forward),
    ):
        yield

"""A call with one tensor in memory that is too large to copy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from harness._torch.ops.dispatching import EveryOp
from harness._torch.pytree import map_leaves, tree_map
from harness._torch.tensors import fill_with_zeros, is_plain
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.checks.judge import judge
from harness.checks.policies import SAME_VALUES
from harness.compare.snapshot import Call
from harness.compare.tolerance import Tolerance
from harness.model.findings import Finding
from harness.model.raising import users_code
from harness.subjects.eager_op_call import EagerOpCall

_Place = Callable[[torch.Tensor], torch.Tensor]
_LARGE = 1 << 30  # Bytes.


class _FarCall(EagerOpCall):
    def run(self, mode: EveryOp) -> Sequence[Call]:
        return super().run(EveryOp(fill=fill_with_zeros))  # A nudge would touch all the gaps.


def overflow(call: FrozenCall, path: str, evidence: str) -> Finding:
    what = f"goes wrong where the offsets in `{path}` pass 2^31"
    remedy = "Compute offsets in 64 bits, or refuse such tensors. A large batch or cache has them."
    return breach(call, rules.LARGE_OFFSET, argument_of(path), what, remedy, evidence)


def check_far(
    call: FrozenCall, path: str, place: _Place, tolerance: Tolerance
) -> Iterator[Finding]:
    def function(*args: Any, **kwargs: Any) -> Any:
        names = (each.name for each in call.schema.arguments)
        moved: list[tuple[torch.Tensor, torch.Tensor, object]] = []

        def move(at: str, value: Any) -> object:
            if at == path:
                moved.append((value, far := place(value), far.grad_fn))
                return far
            return value

        args = tuple(map_leaves(move, x, name) for x, name in zip(args, names, strict=False))
        kwargs = {name: map_leaves(move, x, name) for name, x in kwargs.items()}
        with users_code():
            result = call.op(*args, **kwargs)
        ((near, far, history),) = moved
        if path in call.mutated:  # Autograd learns of the write only if it has seen the op's.
            (near.data if far.grad_fn is history else near).copy_(far)
        return tree_map(lambda x: near if x is far else _dense(x), result)

    sides = EagerOpCall(call, "as given"), _FarCall(call, "far apart", function=function)
    if sides[0].calls[0].has_drawn:
        return
    for each in judge(*sides, SAME_VALUES, tolerance).findings[:1]:
        yield overflow(call, path, f"With its rows that far apart, {each.headline}.")


def _dense(value: object) -> object:
    if not (isinstance(value, torch.Tensor) and is_plain(value)):
        return value
    is_far = value.untyped_storage().nbytes() > _LARGE
    return value.clone(memory_format=torch.contiguous_format) if is_far else value

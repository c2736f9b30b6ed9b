"""Lays a recorded product's result out as eager's own call would."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch

from harness._torch.generators import Generators
from harness._torch.ops.dispatching import Dispatched, tensors_in
from harness._torch.pytree import tree_map
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.recording import RecordedCall
from harness.compare.closeness import distance
from harness.compare.constants import SAME_VALUE

_Strides = list[tuple[int, ...]]
_known: dict[Hashable, _Strides | None] = {}


def eager_strides(
    call: Dispatched, own: Checkpoint, recorded: RecordedCall, generators: Generators
) -> _Strides | None:
    """Returns the strides of eager's results; None if torch's kernel depends on the layout.

    Only the kernel knows, so it runs once in a process for each pair of layouts, on the recorded
    values.
    """
    key = own.key, own.strides, recorded.strides, torch.backends.mkldnn.enabled
    if key not in _known:
        theirs = recorded.checkpoint.operands
        twins = {id(each): laid_out_like(each, theirs[name]) for name, each in own.operands.items()}
        args, kwargs = call.changed(lambda each: twins.get(id(each), each))
        with generators.restored() if call.facts.is_random else nullcontext():
            results = list(tensors_in(call.run(args, kwargs)))
        first, addends = results[0], (own.addend.tensor, recorded.checkpoint.addend.tensor)
        made = recorded.made()[0].to(first.device)
        if any(each is not None for each in addends):
            first, made = (
                x if y is None else x - y.to(x.device)
                for x, y in zip((first, made), addends, strict=True)
            )
        is_same = distance(first, made) < SAME_VALUE / 10
        _known[key] = [each.stride() for each in results] if is_same else None
    return _known[key]


def with_strides(result: Any, strides: _Strides) -> Any:
    pending = iter(strides)

    def change(each: object) -> object:
        if not (isinstance(each, torch.Tensor) and each.numel()):
            return each
        wanted = next(pending, each.stride())
        if wanted == each.stride() or len(wanted) != each.dim():
            return each
        return each.new_empty_strided(each.shape, wanted).copy_(each)

    return tree_map(change, result)


def laid_out_like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns a copy of the values with the tensor's strides, even if it is expanded."""
    once = tuple(slice(None if step else 1) for step in tensor.stride())
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    copy[once].copy_(values.reshape(tensor.shape)[once])
    return copy

"""Shows a case's call to the variants, and makes their changes to what its factory returns."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from harness.compare.leaves import address
from harness.compare.overlap import repeats
from harness.compare.values import is_inexact
from harness.engine.arguments import Arguments
from harness.engine.scenario import Given
from harness.model.raising import harness_code
from harness.variants.variant import CallArgs, Change

_MOST_SAMPLED = 8


def call_args(arguments: Arguments) -> CallArgs:
    """Takes the call's arguments before it is made."""
    args = _named(arguments.order, (arguments.args, arguments.kwargs))
    values = arguments.values()
    addresses = list(map(address, [*values.values(), *arguments.hidden(values).values()]))
    movable = [
        path
        for path, each in args.tensors.items()
        if type(each) is torch.Tensor
        and each.numel()
        and each.is_leaf
        and not (repeats(each) or each.is_conj() or each.is_neg())
        and addresses.count(address(each)) == 1
    ]
    return replace(args, movable=movable, sample=movable[:_MOST_SAMPLED])


def changed(order: Sequence[str], change: Change, given: Given) -> Given:
    """Returns the arguments after the change. `order` has the names of the function's."""
    with harness_code(), torch.no_grad():
        old = _named(order, given)
        new = change(old)
        moved = {p: x for p, x in new.tensors.items() if x is not old.tensors.get(p, x)}
        new = new.replacing({p: _in_place_of(old.tensors[p], x) for p, x in moved.items()})
        values = dict(new.values)
        return tuple(values.pop(name) for name in order[: len(given[0])]), values


def unchanged(given: Given) -> Given:
    return given


def _named(order: Sequence[str], given: Given) -> CallArgs:
    return CallArgs({**dict(zip(order, given[0], strict=False)), **given[1]})


def _in_place_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if old.requires_grad and is_inexact(new.dtype):
        new = new.detach().requires_grad_()
    vars(new).update(vars(old))  # Such as the marks of mark_dynamic.
    return new

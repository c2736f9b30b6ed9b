"""Holds a vmap rule against a loop."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from harness._torch.autograd import has_own_vmap
from harness._torch.ops.dispatching import EveryOp
from harness._torch.ops.running import has_vmap_rule
from harness._torch.pytree import leaves_by_path
from harness.auditing.guess import listed
from harness.capture.frozen_call import FrozenCall, Tensors
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import rules
from harness.checks.contracts.formula_rules import is_on_purpose
from harness.checks.contracts.rules import Contracts, breach
from harness.compare.agreement import Agreement, Side
from harness.compare.snapshot import Call, Snapshot
from harness.compare.tolerance import Tolerance
from harness.model.errors import first_line
from harness.model.unchecked import Unchecked
from harness.subjects.op_call import argument_path

_MOST_ALONE = 4
_REMEDY = "Move each argument's batch dimension, which may be None, and return the results' own."

_Dims = dict[str, int]  # Of the arguments that are batched.


def has_rule(call: FrozenCall) -> bool:
    if isinstance(call.op, FunctionOp):
        return bool(call.op.autograd_class and has_own_vmap(call.op.autograd_class))
    return has_vmap_rule(call.op)


def check_vmap(call: FrozenCall, tolerance: Tolerance) -> Contracts:
    call, found = replace(call, grads=()), Contracts()
    for dims in _batchings(call):
        where = f"with {listed(dims)} batched at {'0' if 0 in dims.values() else 'the end'}"
        loop, rule = (
            _side(name, call, dims, how) for name, how in (("loop", _loop), ("vmap", _vmap))
        )
        try:
            _ = loop.calls
        except Exception as error:
            text = f"The vmap rule of {call.name} was not checked {where}: a loop raises"
            found.unchecked.append(Unchecked("variant", f"{text} {first_line(error)}"))
            continue
        try:
            if other := next(Agreement(loop, rule, tolerance).disagreements(), None):
                headline = "has a vmap rule that does not agree with a loop"
                details = f"Under vmap {where}, {other}", *other.details
                found.breaches.append(
                    breach(call, rules.VMAP, "values", headline, _REMEDY, *details)
                )
        except Exception as error:
            said = f"raises {where}: {first_line(error)}"
            if is_on_purpose(error):
                found.unchecked.append(Unchecked("variant", f"The vmap rule of {call.name} {said}"))
            else:
                headline = f"has a vmap rule that {said}"
                found.breaches.append(breach(call, rules.VMAP, "raises", headline, _REMEDY))
    return Contracts(rules.distinct(found.breaches), found.unchecked)


def _batchings(call: FrozenCall) -> Iterator[_Dims]:
    """All arguments, and each alone. One that is written must be batched if any is."""
    paths = list(call.views)
    alone = [[*dict.fromkeys([path, *call.mutated])] for path in paths[:_MOST_ALONE]]
    for chosen in dict.fromkeys(map(tuple, filter(None, [paths, *alone]))):
        yield dict.fromkeys(chosen, 0)
        if any(call.views[path].shape for path in chosen):
            yield {path: len(call.views[path].shape) or 0 for path in chosen}


def _side(name: str, call: FrozenCall, dims: _Dims, how: Callable[..., Tensors]) -> Side:
    sizes = {size for view in call.views.values() for size in view.shape}
    batch = next(size for size in range(2, len(sizes) + 3) if size not in sizes)

    def run(mode: EveryOp) -> list[Call]:
        tensors = call.tensors()
        batched = {path: _batch_of(tensors[path], batch, dim) for path, dim in dims.items()}

        def function(own: Tensors) -> Tensors:
            args, kwargs = call.bind({**tensors, **own})
            results = leaves_by_path(call.op(*args, **kwargs), "output").items()
            return {path: each for path, each in results if isinstance(each, torch.Tensor)}

        with torch.no_grad(), call.autocasting(), mode:
            results = how(function, batched, dims)
        results |= {argument_path(path): batched[path] for path in call.mutated}
        return [Call(Snapshot(), Snapshot.of(results.items()), set(results))]

    return Side(name, run)


def _batch_of(tensor: torch.Tensor, batch: int, dim: int) -> torch.Tensor:
    """Entries that differ, and are as valid as the first: indices stay in their range."""
    entries = [tensor.roll(at, 0) if tensor.dim() else tensor for at in range(batch)]
    if tensor.is_floating_point() and tensor.dtype.itemsize > 1:
        entries = [each * (1 - at / (2 * batch)) for at, each in enumerate(entries)]
    return torch.stack(entries, dim)


def _loop(function: Callable[[Tensors], Tensors], batched: Tensors, dims: _Dims) -> Tensors:
    results = []
    for entries in zip(*(batched[path].unbind(dim) for path, dim in dims.items()), strict=True):
        own = {path: each.contiguous() for path, each in zip(dims, entries, strict=True)}
        results.append(function(own))
        for entry, each in zip(entries, own.values(), strict=True):
            entry.copy_(each)
    return {path: torch.stack([each[path] for each in results]) for path in results[0]}


def _vmap(function: Callable[[Tensors], Tensors], batched: Tensors, dims: _Dims) -> Any:
    # vmap wants a result, though the op may only write.
    first = next(iter(dims))
    return torch.vmap(lambda own: (function(own), own[first]), in_dims=(dims,))(batched)[0]

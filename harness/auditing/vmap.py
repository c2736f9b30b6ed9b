"""Holds a vmap rule against a loop."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from harness._torch.autograd import has_own_vmap
from harness._torch.ops.dispatching import EveryOp
from harness._torch.ops.running import has_vmap_rule
from harness._torch.pytree import leaves_by_path
from harness.capture.frozen_args import Tensors
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import rules
from harness.checks.contracts.formula_rules import is_on_purpose
from harness.checks.contracts.rules import breach
from harness.checks.judge import judge
from harness.checks.policies import SAME_VALUES
from harness.compare.snapshot import Call, Snapshot
from harness.compare.tolerance import Tolerance
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError, harness_code, users_code
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import argument_path
from harness.subjects.subject import Subject
from harness.variants.variant import listed

_MOST_ALONE = 4
_REMEDY = "Move each argument's batch dimension, which may be None, and return the results' own."

_Dims = dict[str, int]  # Of the arguments that are batched.


def has_rule(call: FrozenCall) -> bool:
    if isinstance(call.op, FunctionOp):
        return bool(call.op.autograd_class and has_own_vmap(call.op.autograd_class))
    return has_vmap_rule(call.op)


def check_vmap(call: FrozenCall, tolerance: Tolerance) -> Outcome:
    call, found = replace(call, grads=()), Outcome()
    for dims in _batchings(call):
        where = f"with {listed(dims)} batched at {'0' if 0 in dims.values() else 'the end'}"
        loop, rule = (
            _Batched(name, call, dims, how) for name, how in (("loop", _loop), ("vmap", _vmap))
        )
        try:
            _ = loop.calls
        except UserCodeError as error:
            text = f"The vmap rule of {call.name} was not checked {where}: a loop raises"
            found.unchecked.append(Unchecked("variant", f"{text} {error}"))
            continue
        try:
            for other in judge(loop, rule, SAME_VALUES, tolerance).findings[:1]:
                headline = "has a vmap rule that does not agree with a loop"
                details = f"Under vmap {where}, {other.headline}", *other.details
                found.findings.append(
                    breach(call, rules.VMAP, "values", headline, _REMEDY, *details)
                )
        except UserCodeError as error:
            said = f"raises {where}: {error}"
            if is_on_purpose(error.error):
                found.unchecked.append(Unchecked("variant", f"The vmap rule of {call.name} {said}"))
            else:
                headline = f"has a vmap rule that {said}"
                found.findings.append(breach(call, rules.VMAP, "raises", headline, _REMEDY))
    return Outcome(rules.distinct(found.findings), found.unchecked)


def _batchings(call: FrozenCall) -> Iterator[_Dims]:
    """Yields batchings of all arguments, and of each alone. Written ones are always batched."""
    paths = list(call.views)
    alone = [[*dict.fromkeys([path, *call.mutated])] for path in paths[:_MOST_ALONE]]
    for chosen in dict.fromkeys(map(tuple, filter(None, [paths, *alone]))):
        yield dict.fromkeys(chosen, 0)
        if any(call.views[path].shape for path in chosen):
            yield {path: len(call.views[path].shape) or 0 for path in chosen}


class _Batched(Subject):
    """A batch of calls like the given one, made by `how`."""

    def __init__(
        self, name: str, call: FrozenCall, dims: _Dims, how: Callable[..., Tensors]
    ) -> None:
        super().__init__(name)
        self._call, self._dims, self._how = call, dims, how

    def run(self, mode: EveryOp) -> list[Call]:
        call, tensors = self._call, self._call.tensors()
        sizes = {size for view in call.views.values() for size in view.shape}
        batch = next(size for size in range(2, len(sizes) + 3) if size not in sizes)
        batched = {path: _batch_of(tensors[path], batch, dim) for path, dim in self._dims.items()}

        def function(own: Tensors) -> Tensors:
            with harness_code():
                args, kwargs = call.bind({**tensors, **own})
                with users_code():
                    result = call.op(*args, **kwargs)
                results = leaves_by_path(result, "output").items()
                return {path: each for path, each in results if isinstance(each, torch.Tensor)}

        with torch.no_grad(), call.autocasting(), mode:
            results = self._how(function, batched, self._dims)
        results |= {argument_path(path): batched[path] for path in call.mutated}
        return [Call(Snapshot(), Snapshot.of(results.items()), set(results))]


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
    with users_code():  # Their sizes may depend on the data.
        return {path: torch.stack([each[path] for each in results]) for path in results[0]}


def _vmap(function: Callable[[Tensors], Tensors], batched: Tensors, dims: _Dims) -> Any:
    # vmap wants a result, though the op may only write.
    first = next(iter(dims))
    with users_code():
        return torch.vmap(lambda own: (function(own), own[first]), in_dims=(dims,))(batched)[0]

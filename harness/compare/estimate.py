"""Estimates each element's rounding noise while eager runs, at a few passes for each op.

It only spares reruns: what lies beyond it is measured. So an op that has no rule gets the noise of
its own rounding alone, and no rule may give more than reruns would.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness._torch.ops.dispatching import Dispatched, EveryOp, decomposition_of, tensors_in
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import schema_of
from harness._torch.ops.rounding import Rounding, is_pointwise, plain_name, rounding_of
from harness.compare.constants import growth, step_of
from harness.compare.nudges import is_whole
from harness.compare.nudging import terms_of
from harness.compare.overlap import repeats
from harness.model.raising import UserCodeError, users_code

_ESTIMATED = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST_CACHE = 1 << 24  # Elements. A write to part of a larger storage would cost all of it.
# Each element of the result is a sum of some that it was given.
_ADDING = (
    *("sum", "mean", "cumsum", "index_add", "scatter_add", "index_put", "_index_put_impl"),
    *("embedding_dense_backward", "max_pool2d_with_indices_backward"),
)
_VARIANCES = ("var", "var_mean")
_Noises = dict[int, Tensor]  # By the id of each operand that has any.


@dataclass
class _OfStorage:
    itemsize: int
    noise: Tensor | None = None  # For each element. None means that of one rounding.


class Estimator:
    """Makes each op's call, and carries the noise of its operands into its results."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, _OfStorage]
        self._known = weakref.WeakKeyDictionary()
        self._written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._terms = 0  # Of the op that is being taken apart.

    def of(self, tensor: Tensor) -> Tensor | None:
        """Returns the noise of each element, or None if nothing has rounded any."""
        known = self._known.get(tensor.untyped_storage())
        if not known or known.itemsize != tensor.element_size() or tensor.dtype not in _ESTIMATED:
            return None
        if known.noise is None:
            return one_rounding(tensor)
        with suppress(RuntimeError):  # The storage has grown.
            return known.noise.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return None

    def rounded(self, tensor: Tensor) -> None:
        """Gives a new tensor the noise of one rounding."""
        self._known[tensor.untyped_storage()] = _OfStorage(tensor.element_size())

    def exact(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() in self._known:
            self._store(tensor, tensor.new_zeros((), dtype=torch.float32))

    def __call__(self, call: Dispatched) -> Any:
        if call.facts.is_view or call.facts.allocates:
            return call.run(call.args, call.kwargs)
        noises = {id(x): noise for x in call.tensors if (noise := self.of(x)) is not None}
        rounding, written = rounding_of(call), call.written
        is_exact = rounding in (Rounding.MOVES, Rounding.SELECTS, Rounding.COMPARES)
        is_large = any(_elements(each) > _LARGEST_CACHE > each.numel() for each in written) or (
            rounding is Rounding.MOVES and any(x.numel() > _LARGEST_CACHE for x in written)
        )
        if is_large or (is_exact and not noises):
            return call.run(call.args, call.kwargs)
        carried: list[Tensor | None] = []
        behind_schema: list[tuple[Tensor, Tensor]] = []
        is_opaque = (
            call.facts.is_kernel or call.facts.is_random or call.facts.name.startswith("_for")
        )
        if not is_opaque and any(each.dtype in _ESTIMATED for each in call.tensors):
            with suppress(UserCodeError):  # The op may refuse the values or the dtype of a rule.
                carried = self._carry(call, rounding, noises, behind_schema)
        for each in written:  # Its values are about to be lost.
            self._spell_out(each)
        result = call.run(call.args, call.kwargs)
        if rounding is Rounding.CASTS:
            source, made = call.tensors[-1:], list(tensors_in(result))
            is_exact = all(_holds(one, other) for one, other in zip(made, source, strict=False))
        made = list(tensors_in(result)) or written
        for tensor, noise in zip(made, [*carried, *[None] * len(made)], strict=False):
            if tensor.dtype not in _ESTIMATED:
                continue
            is_new = not any(tensor.untyped_storage() is x.untyped_storage() for x in call.tensors)
            if noise is None or not (noise.shape == tensor.shape or rounding is Rounding.CASTS):
                noise = tensor.new_zeros((), dtype=torch.float32)
                if is_new:
                    if not is_exact:
                        self.rounded(tensor)
                    continue
            if not (is_exact or (rounding is Rounding.ROUNDS and plain_name(call) in _ADDING)):
                noise = one_rounding(tensor).hypot_(noise)
            self._store(tensor, noise)
        for tensor, noise in behind_schema:
            self._store(tensor, noise)
        return result

    def _carry(
        self,
        call: Dispatched,
        rounding: Rounding,
        noises: _Noises,
        behind_schema: list[tuple[Tensor, Tensor]],
    ) -> list[Tensor | None]:
        """Returns, for each result, the noise that it has before its own rounding."""
        name, first = plain_name(call), call.args[0] if call.args else None
        if rounding is Rounding.CASTS:
            return [noises.get(id(call.args[name == "copy"]))]
        if rounding is Rounding.MOVES:
            return _on(call, lambda each: noises.get(id(each), _zeros_like(each)))
        if rounding in (Rounding.COMPARES, Rounding.STEPS, Rounding.MULTIPLIES):
            return []
        if name in ("add", "sub", "mul") and not call.kwargs and len(call.args) == 2:
            return [_of_arithmetic(name, call.args, noises)]
        if name in _ADDING and "dtype" not in call.kwargs:
            return _of_sum(call, noises, self._terms)
        if name in _VARIANCES and call.op.namespace == "aten" and isinstance(first, Tensor):
            return self._by_parts(call, functools.partial(_variance, call), behind_schema)
        parts = None if rounding is Rounding.SELECTS else decomposition_of(call.op)
        if parts and (found := self._by_parts(call, parts, behind_schema)):
            return found
        if noises and (is_pointwise(call.op) or rounding is Rounding.SELECTS):
            return _by_differences(call, noises, both_ways=rounding is Rounding.SELECTS)
        return []

    def _by_parts(
        self, call: Dispatched, parts: Callable[..., Any], written: list[tuple[Tensor, Tensor]]
    ) -> list[Tensor | None]:
        """Takes the op apart as Inductor does. Its schema may not say all that it writes."""
        copies: dict[int, Tensor] = {}
        # Eager's kernel may round the mean, or scale first, so even an exact operand counts.
        rounds_operands = rounding_of(call) is Rounding.SUMS
        with EveryOp(self).pushed():
            if call.written or not is_pointwise(call.op):
                copies = {id(each): each.clone() for each in call.tensors}
            args, kwargs = call.changed(lambda each: copies.get(id(each), each))
            for copy in copies.values():
                if rounds_operands and self.of(copy) is None and _is_rough(copy):
                    self.rounded(copy)
                self._written.discard(copy.untyped_storage())
            outer, self._terms = self._terms, terms_of(call) if rounds_operands else self._terms
            try:
                result = _try(parts, args, kwargs)
            finally:
                self._terms = outer
        for each in call.tensors if copies and not call.written else ():
            noise = self.of(copy := copies[id(each)])
            if copy.untyped_storage() in self._written and noise is not None:
                written.append((each, noise))
        return [self.of(each) for each in tensors_in(result)]

    def _spell_out(self, tensor: Tensor) -> None:
        known = self._known.get(storage := tensor.untyped_storage())
        if known and known.noise is None and known.itemsize == tensor.element_size():
            known.noise = one_rounding(tensor.new_empty(0).set_(storage))

    def _store(self, tensor: Tensor, noise: Tensor) -> None:
        storage, noise = tensor.untyped_storage(), noise.float().nan_to_num(0, 0, 0)
        self._written.add(storage)
        known, elements = self._known.get(storage), _elements(tensor)
        is_all = elements == tensor.numel() and not repeats(tensor)
        if is_all and (noise.shape, noise.stride()) == (tensor.shape, tensor.stride()):
            self._known[storage] = _OfStorage(
                tensor.element_size(), noise.as_strided([elements], [1])
            )
            return
        self._spell_out(tensor)
        if not (known and known.noise is not None and len(known.noise) == elements):
            known = self._known[storage] = _OfStorage(tensor.element_size())
            known.noise = noise.new_zeros(elements)
        if not repeats(tensor):
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            known.noise.as_strided(*layout).copy_(noise)


def _try(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    with users_code():
        return function(*args, **kwargs)


def one_rounding(tensor: Tensor) -> Tensor:
    return tensor.detach().abs().float().mul_(step_of(tensor.dtype))


def _is_rough(tensor: Tensor) -> bool:
    return tensor.dtype in _ESTIMATED and not is_whole(tensor, tensor.dtype)


def _elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, dtype=torch.float32)


def _holds(wider: Tensor, source: Tensor) -> bool:
    """Returns whether a cast has rounded nothing."""
    if not (wider.is_floating_point() and source.is_floating_point()):
        return True
    return torch.finfo(wider.dtype).eps <= torch.finfo(source.dtype).eps


def _on(call: Dispatched, change: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
    """Calls the op on what `change` makes of its floats, and with zero for its constants."""
    written = set(map(id, call.written))

    def changed(each: Tensor) -> Tensor:
        new = change(each) if each.is_floating_point() else each
        return new.clone() if id(each) in written else new

    numbers = [each.name for each in schema_of(call.op).arguments if each.type == "number"]
    zeros = {name: 0 for name in numbers if name in ("value", "fill_value")}
    args, kwargs = call.replacing(zeros, *call.changed(changed))
    if "_like" in call.facts.name or call.facts.name.startswith("new_"):
        return []
    return list(tensors_in(_try(call.op, args, kwargs)))


def _of_arithmetic(name: str, operands: Any, noises: _Noises) -> Tensor | None:
    terms = []
    for own, other in (operands, operands[::-1]):
        if (noise := noises.get(id(own))) is not None:
            terms.append(noise * other if name == "mul" else noise)
    if not terms:
        return None
    shape = torch.broadcast_tensors(*(each for each in operands if isinstance(each, Tensor)))[0]
    return (torch.hypot(*terms) if terms[1:] else terms[0].abs()).expand_as(shape)


def _of_sum(call: Dispatched, noises: _Noises, outer_terms: int) -> list[Tensor | None]:
    """Independent errors add as squares. Each term also has that of the sum that it goes into."""
    step = step_of(call.tensors[0].dtype)
    if rounding_of(call) is Rounding.SUMS:
        step = step_of(torch.float32) * growth(max(outer_terms, terms_of(call)))

    def squared(each: Tensor) -> Tensor:
        own = each.abs().float().mul_(step)
        return (own.hypot_(noises[id(each)]) if id(each) in noises else own).double().square_()

    first, (total, *_) = call.tensors[0], [*_on(call, squared), None]
    if total is None or not total.is_floating_point():
        return []
    terms = first.numel() // total.numel()
    noise = (total / terms if plain_name(call) == "mean" else total).sqrt_().float()
    if terms > 1 and plain_name(call) in ("sum", "mean") and first.dtype == torch.float32:
        plain = call.op(*call.args, **call.kwargs)
        noise = noise.hypot_(one_rounding(plain) * (growth(terms) - 1))
    return [noise]


def _variance(call: Dispatched, values: Tensor, *_: object, **__: object) -> object:
    named = call.named
    dims, keeps = named.get("dim") or list(range(values.dim())), bool(named.get("keepdim"))
    mean = values.mean(dims, keepdim=True)
    gaps = values - mean
    variance = (gaps * gaps).mean(dims, keepdim=keeps)
    return (variance, mean.view(variance.shape))[: 1 + (plain_name(call) == "var_mean")]


def _by_differences(call: Dispatched, noises: _Noises, both_ways: bool) -> list[Tensor | None]:
    """Moves each operand by its noise, in a wider dtype, and sees how far the result moves."""
    is_half = all(each.element_size() < 4 for each in call.tensors if id(each) in noises)
    dtype, written = torch.float32 if is_half else torch.float64, set(map(id, call.written))
    wide = {id(x): x.to(dtype) if x.is_floating_point() else x for x in call.tensors}

    def result(values: dict[int, Tensor]) -> Any:
        values = values | {key: values[key].clone() for key in written}
        args, kwargs = call.changed(lambda each: values.get(id(each), each))
        return next(tensors_in(_try(call.op, args, kwargs)), None)

    plain, total = result(wide), None
    if plain is None or not plain.is_floating_point():
        return []
    for key, noise in noises.items():
        shifts = (noise, -noise) if both_ways else (noise,)
        moved = [result(wide | {key: wide[key] + each}) for each in shifts]
        if any(each is None or each.shape != plain.shape for each in moved):  # As of `unique`.
            return []
        gap = functools.reduce(torch.maximum, (each.sub_(plain).abs_() for each in moved))
        total = gap if total is None else total.hypot_(gap)
    return [total]

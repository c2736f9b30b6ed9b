"""Runs eager as other rounding might have: each op's operands and results move by about a step.

How far a number moves is a hash of its value. So equal numbers stay equal, and a wrong choice
among exact ties is never put down to rounding.
"""

import functools
import random
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from harness._torch.ops.dispatching import Dispatched, EveryOp, decomposition_of, tensors_in
from harness._torch.ops.library import coordinates
from harness._torch.precision import product_step
from harness.compare.memory import slabs
from harness.compare.overlap import span
from harness.compare.values import few_unequal, is_inexact, step_of
from harness.model.raising import UserCodeError, users_code

# Ops that move, select or compare numbers. One that is missing here only adds noise.
_EXACT = re.compile(
    r"_?(unsafe_|foreach_)?(clone|cat|stack|view|flip|roll|repeat\w*|tri[lu]|diag\w*|\w+_copy"
    r"|\w*_scatter|scatter|gather|index|index_select|index_put|index_fill|take|put|embedding"
    r"|masked_(fill|select|index)|where|\w*pad\dd|constant_pad_nd|im2col|pixel_\w*shuffle"
    r"|sort|topk|kthvalue|(nan)?median|mode|unique\w*|cumm(ax|in)|(a|f|arg)?m(ax|in)(imum)?"
    r"|aminmax|clamp\w*|relu|hardtanh\w*|threshold\w*|(adaptive_)?max_pool\dd(_with_indices)?"
    r"|abs|neg|sign|sgn|round|floor|ceil|trunc|nan_to_num|nextafter|fill|zero|local_scalar_dense"
    r"|(new_)?(empty|zeros|ones|full)\w*|scalar_tensor|(select|slice|diagonal)_backward|is\w+"
    r"|upsample_nearest(_exact)?\dd|searchsorted|bucketize|nonzero\w*|any|all|equal|assert\w*"
    r"|signbit|logical_\w+|count_nonzero|linalg_check_errors|detach|resize\w*|set)_?"
)
_COMPARES = re.compile("eq|ne|[lg][te]")
_CASTS = ("_to_copy", "copy_", "copy", "convert_element_type")
_PRODUCTS = re.compile(r".*(mm|mv|dot|convolution\w*|attention\w*|rnn\w*|linear\w*)_?")
_SUMS = re.compile(r".*(sum|mean|var|std|norm|dot|mv|softmax|loss).*")
# These are commonly computed as a difference from one, so their error does not shrink near zero.
_NEAR_ONE = re.compile(r"(_foreach_)?(tanh|sinh|erfc?|expm1|lgamma|digamma|a(sin|tan|cos)h)_?")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_RUNS = 4
_LARGE_WEIGHT = 1 << 18  # Elements.


class Nudging:
    """What `EveryOp` calls in one rerun. Later ones also widen ops, or take them apart.

    A `faithful` rerun only rounds each op's exact result to either of its two neighbours.
    """

    def __init__(self, rerun: int, faithful: bool = False, is_nested: bool = False) -> None:
        self._salts, self._faithful = random.Random(rerun), faithful
        is_late = rerun >= _PLAIN_RUNS and not is_nested
        self._widens = faithful or (is_late and rerun % 2 == 0)
        self._decomposes = is_late and rerun % 4 == 1 and not faithful
        self.has_rounded = False  # If not, further reruns would show nothing.

    def __call__(self, call: Dispatched) -> Any:
        facts = call.facts
        if facts.is_kernel and coordinates(call.op):
            return self._collective(call)
        if not facts.is_kernel and facts.name in _CASTS:
            return self._cast(call)
        if facts.is_view or (not facts.is_kernel and _is_exact(call)):
            return call.run(call.args, call.kwargs)
        floats = [each for each in call.tensors if is_inexact(each.dtype)]
        if not facts.is_kernel and _COMPARES.fullmatch(facts.name):
            # Eager rounds a scalar operand to the tensor's dtype, and Inductor does not.
            is_half = any(each.dtype.itemsize < 4 for each in floats)
            self.has_rounded |= is_half
            wide = is_half and self._widens and not call.written
            return call.run(*call.changed(_wide) if wide else (call.args, call.kwargs))
        rough = [each for each in floats if not _is_whole(each, each.dtype)]
        can_repeat = not (facts.is_kernel or facts.is_random)
        if self._widens and can_repeat and floats:
            return self._widened(call, rough)
        if self._faithful:
            return call.run(call.args, call.kwargs)
        return self._nudged(call, rough, can_repeat and self._decomposes)

    def _collective(self, call: Dispatched) -> Any:
        """Only a sum rounds. Its result is not there yet, so its terms move."""
        is_sum = call.op.namespace == "c10d" and "reduce" in call.facts.name and not self._faithful
        if not is_sum:
            return call.run(call.args, call.kwargs)
        move, is_in_place = self._mover(call, of_operands=True), "scatter" not in call.facts.name
        terms = tensors_in(call.args[not is_in_place])
        rough = {id(x): x for x in terms if is_inexact(x.dtype) and not _is_whole(x, x.dtype)}
        if "all" not in call.facts.name and is_in_place:  # The other ranks keep theirs.
            rough = {}
        if not is_in_place:
            return call.run(*call.changed(lambda each: move(each) if id(each) in rough else each))
        for each in rough.values():
            _flat(each).copy_(_flat(move(each)))
        return call.run(call.args, call.kwargs)

    def _nudged(self, call: Dispatched, rough: list[Tensor], decomposes: bool) -> Any:
        written = [each for each in call.written if is_inexact(each.dtype)]
        before = [_bits(each).clone() for each in written]
        taken = {each.untyped_storage().data_ptr() for each in written}
        movable = {id(each) for each in rough if each.untyped_storage().data_ptr() not in taken}
        weight = _large_weight(call, [each for each in rough if id(each) in movable])
        movable -= {id(weight)}
        move = self._mover(call, of_operands=True, times=1 if weight is None else 2**0.5)
        result = call.run(*call.changed(lambda each: move(each) if id(each) in movable else each))
        if decomposes and not written:
            with suppress(UserCodeError):  # Not every decomposition works outside the compiler.
                self._add_inner_noise(call, result)
        move = self._mover(call, of_operands=False)
        for each in _new_floats(call, result):
            if rough or not _is_whole(each, each.dtype):
                _flat(each).copy_(_flat(move(each)))
        for each, was in zip(written, before, strict=True):
            if rough or not _is_whole(each, each.dtype):
                is_changed = _bits(each) != was
                _bits(each)[is_changed] = _bits(move(_bits(each)[is_changed].view(each.dtype)))
        return result

    def _add_inner_noise(self, call: Dispatched, result: Any) -> None:
        """Adds what rounding does between the op's parts. A wrong decomposition cancels out."""
        if (parts := decomposition_of(call.op)) is None:
            return
        nudged = EveryOp(Nudging(self._salts.getrandbits(32), is_nested=True))
        with users_code():
            plain = parts(*call.args, **call.kwargs)
            with nudged:
                noisy = parts(*call.args, **call.kwargs)
        for real, one, other in zip(*map(tensors_in, (result, plain, noisy)), strict=False):
            if is_inexact(real.dtype) and real.shape == one.shape == other.shape:
                real.copy_(_wide(real) + (_wide(other) - _wide(one)).nan_to_num(0, 0, 0))

    def _widened(self, call: Dispatched, rough: list[Tensor]) -> Any:
        """Runs the op in float64 too, and rounds that into the results that it really made."""
        move, written = self._mover(call, of_operands=True), call.written
        moved = set() if self._faithful else set(map(id, rough)) - set(map(id, written))
        twins = {id(each): _wide(each).clone() for each in written}

        def widen(each: Tensor) -> Tensor:
            if id(each) in twins:
                return twins[id(each)]
            return move(each, torch.float64) if id(each) in moved else _wide(each)

        args, kwargs = call.changed(widen)
        before = [twins[id(each)].clone() for each in written]
        result = call.run(call.args, call.kwargs)
        try:
            wide_result = call.run(args, kwargs)
        except Exception:  # It has no kernel for float64.
            return result
        move, given = self._mover(call, of_operands=False), set(map(id, call.tensors))
        pairs = zip(tensors_in(result), tensors_in(wide_result), strict=False)
        fresh = [(real, fine, None) for real, fine in pairs if id(real) not in given]
        in_place = zip(written, (twins[id(each)] for each in written), before, strict=True)
        for real, fine, was in (*fresh, *in_place):
            if real.shape != fine.shape:
                continue
            if not is_inexact(real.dtype):
                real.copy_(fine)  # Indices, which must go with their values.
            elif rough or not _is_whole(fine, real.dtype):
                usable = fine.isfinite() & _wide(real).isfinite()
                usable &= True if was is None or was.shape != fine.shape else fine != was
                real.copy_(torch.where(usable, move(fine, like=real.dtype), _wide(real)))
        return result

    def _cast(self, call: Dispatched) -> Any:
        is_copy = call.facts.name.startswith("copy")
        source = call.args[is_copy]
        dtype = call.args[0].dtype if is_copy else call.kwargs.get("dtype", call.args[-1])
        rounds = isinstance(dtype, torch.dtype) and is_inexact(dtype) and any(
            is_inexact(each.dtype) and each.dtype != dtype and _eps(each.dtype) < _eps(dtype)
            for each in tensors_in(source)
        )  # fmt: skip
        if not (rounds and dtype) or _is_whole(source, dtype):
            return call.run(call.args, call.kwargs)
        moved = self._mover(call, of_operands=False)(source, like=dtype)
        return call.run((*call.args[:is_copy], moved, *call.args[is_copy + 1 :]), call.kwargs)

    def _mover(
        self, call: Dispatched, of_operands: bool, times: float = 1
    ) -> Callable[..., Tensor]:
        """A function that nudges this op's operands, or its results."""
        salt, name = self._salts.getrandbits(62) | 1, call.facts.name
        # The error of a sum grows with the root of its length, whatever the order.
        terms = max((each.numel() for each in call.tensors), default=1) if _is_sum(call) else 1
        is_product = of_operands and bool(_PRODUCTS.fullmatch(name))
        is_near_one = not of_operands and bool(_NEAR_ONE.fullmatch(name))

        def move(values: Tensor, into: torch.dtype | None = None, like: Any = None) -> Tensor:
            self.has_rounded = True
            like = like or values.dtype
            inner = min(step_of(like), step_of(torch.float32))  # Kernels compute in this.
            step = max(step_of(like), inner * _growth(call, terms))
            if of_operands and like.itemsize == 1:  # No op computes in fp8.
                step = inner
            if is_product and like == torch.float32:
                step = max(step, product_step(values.device, "conv" in name))
            values = _wide(values) if into else values
            how = functools.partial(_nudge, salt=salt, like=like.to_real())
            if self._faithful:
                return _by_slab(values, functools.partial(how, step=0.0, least=0.0))
            return _by_slab(
                values, functools.partial(how, step=step * times, least=inner * is_near_one)
            )

        return move


def _is_exact(call: Dispatched) -> bool:
    accumulates = "put" in call.facts.name and (call.args[-1] is True or any(call.kwargs.values()))
    return bool(_EXACT.fullmatch(call.facts.name)) and not accumulates


def _large_weight(call: Dispatched, movable: list[Tensor]) -> Tensor | None:
    """A factor that would take long to nudge. Moving the other one further gives the same noise."""
    if call.facts.is_kernel or call.facts.name not in ("mm", "addmm"):
        return None
    small, large = sorted(call.args[call.facts.name == "addmm" :][:2], key=Tensor.numel)
    is_large = large.numel() >= max(_LARGE_WEIGHT, 8 * small.numel())
    return large if is_large and {id(small), id(large)} <= set(map(id, movable)) else None


def _is_sum(call: Dispatched) -> bool:
    return not call.facts.is_kernel and bool(_SUMS.fullmatch(call.facts.name))


def _growth(call: Dispatched, elements: int) -> float:
    """How many times the usual step a long sum's error is. 4,096 terms are still usual."""
    if elements <= 4096:
        return 1.0
    first = call.tensors[0]
    dims: Any = next((each for each in call.args[1:] if type(each) in (int, list)), [])
    dims = [dims] if isinstance(dims, int) else dims
    are_dims = dims and all(
        type(each) is int and -first.dim() <= each < first.dim() for each in dims
    )
    terms = torch.Size(first.shape[each] for each in dims).numel() if are_dims else elements
    return float(max(terms / 4096, 1) ** 0.5)


def _nudge(values: Tensor, salt: int, like: torch.dtype, step: float, least: float) -> Tensor:
    """Moves each value by up to `step` of its size, or with 0 by up to half a unit of `like`."""
    work = values if values.dtype.itemsize >= 4 else values.float()
    size, limits = work.abs(), torch.finfo(like)
    width = 8 * work.dtype.itemsize
    # The product wraps round, so its top bits depend on all of the value's.
    shift = (_bits(size) * (salt % 2 ** (width - 1))).to(work.dtype) * 2.0 ** (1 - width)
    reach = size.clamp(min=limits.tiny)
    reach = reach * step + least if step else reach.log2().floor().exp2() * (limits.eps / 2)
    moved = (size + shift * reach).clamp(0, limits.max).copysign(work)
    return torch.where((size > 0) & (size <= limits.max), moved, work).to(values.dtype)


def _by_slab(values: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A changed copy, with the same strides."""
    values = values.resolve_conj().resolve_neg()
    source = _flat(values)
    target = torch.empty_like(source)
    one, other = (torch.view_as_real(x) if x.is_complex() else x for x in (source, target))
    for slab in slabs(one):
        if at := few_unequal(one[slab], 0):  # Zeros stay, and a cache is mostly zeros.
            other[slab].copy_(one[slab])[at] = change(one[slab][at])
        else:
            other[slab] = change(one[slab])
    return target.as_strided(values.shape, values.stride())


def _flat(values: Tensor) -> Tensor:
    return values.as_strided([span(values)], [1])


def _bits(values: Tensor) -> Tensor:
    """The values as integers, which can be indexed and compared whatever the dtype."""
    return values if values.is_complex() else values.view(_INTEGERS[values.dtype.itemsize])


def _is_whole(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether all are small whole numbers, such as positions or a mask, which nothing rounded."""
    if values.is_complex():
        return False
    limit = 1 / _eps(dtype)
    # Most tensors fail on their first few elements.
    for part in (values[(slice(4),) * values.dim()], *(values[each] for each in slabs(values))):
        sizes = part[few_unequal(part, 0) or ...].to(torch.float64).abs().nan_to_num(0, 0)
        if (sizes != sizes.floor().clamp(max=limit)).any():
            return False
    return True


def _new_floats(call: Dispatched, result: Any) -> list[Tensor]:
    given = {each.untyped_storage().data_ptr() for each in call.tensors}
    made = (each for each in tensors_in(result) if is_inexact(each.dtype))
    return [each for each in made if each.untyped_storage().data_ptr() not in given]


def _wide(values: Tensor) -> Tensor:
    if not is_inexact(values.dtype):
        return values
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps

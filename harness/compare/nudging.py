"""Runs eager as other rounding might have: each op's operands and results move by about a step."""

import functools
import random
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness._torch.ops.dispatching import Dispatched, EveryOp, decomposition_of, tensors_in
from harness._torch.ops.indexing import within_domain
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import coordinates
from harness._torch.ops.rounding import Rounding, is_pointwise, rounding_of, takes_running_mean
from harness._torch.precision import product_step
from harness.compare.constants import LARGE_WEIGHT, RERUNS, USUAL_TERMS, few_steps, growth, step_of
from harness.compare.nudges import by_slab, is_whole, nudge, wide
from harness.compare.values import bits, flat, is_inexact
from harness.model.raising import UserCodeError, users_code

_Storages = weakref.WeakSet[torch.UntypedStorage]
_INDICES = (torch.int32, torch.int64)


class Nudging:
    """What `EveryOp` calls in one rerun. Later ones also widen ops, or take them apart.

    A `faithful` rerun only rounds each op's exact result to either of its two neighbours. One that
    `is_idle` goes through all the motions and moves nothing, so it must give what eager gave.
    """

    def __init__(
        self, rerun: int, faithful: bool = False, is_nested: bool = False, is_idle: bool = False
    ) -> None:
        self._salts, self._faithful, self._is_idle = random.Random(rerun), faithful, is_idle
        is_late = rerun >= RERUNS[0] and not is_nested
        self._widens = faithful or (is_late and rerun % 2 == 0)
        self._decomposes = is_late and rerun % 4 == 1 and not faithful
        self.has_rounded = False  # If not, further reruns would show nothing.
        self._rounded: _Storages = weakref.WeakSet()  # What some rounding has gone into.
        self._guessed: _Storages = weakref.WeakSet()  # Integers that were cast from such numbers.
        self._kernels = 0  # That are running.

    def __call__(self, call: Dispatched) -> Any:
        if call.facts.is_view:
            return call.run(call.args, call.kwargs)
        if call.facts.is_kernel and coordinates(call.op):
            return self._collective(call)
        rounding, run = rounding_of(call), call.run
        if rounding is Rounding.ASSERTS:  # They held in eager, and on a GPU they end the process.
            return None
        is_rounded = _any_in(call.tensors, self._rounded)
        is_guess = _any_in(call.tensors, self._guessed) or (
            is_rounded and rounding is Rounding.CASTS and is_inexact(call.tensors[-1].dtype)
        )
        call = replace(call, run=functools.partial(self._run_in_domain, call, run))
        earlier, self.has_rounded = self.has_rounded, False
        try:
            result = self._by_rounding(call, rounding, is_rounded)
            made = [*tensors_in(result), *call.written]
            if is_rounded or self.has_rounded:
                self._rounded.update(each.untyped_storage() for each in made)
            if is_guess:
                self._guessed.update(x.untyped_storage() for x in made if x.dtype in _INDICES)
            return result
        finally:
            self.has_rounded |= earlier

    def _by_rounding(self, call: Dispatched, rounding: Rounding, is_rounded: bool) -> Any:
        if rounding is Rounding.CASTS:
            return self._cast(call)
        floats = [each for each in call.tensors if is_inexact(each.dtype)]
        if rounding is Rounding.COMPARES or (rounding is Rounding.STEPS and not is_rounded):
            # Eager rounds a scalar operand to the tensor's dtype, and Inductor does not.
            is_half = any(each.dtype.itemsize < 4 for each in floats)
            self.has_rounded |= is_half
            if is_half and self._widens and not call.written:
                result = call.run(call.args, call.kwargs)
                fine = call.run(*call.changed(lambda x: x.float() if x.is_floating_point() else x))
                for real, other in zip(tensors_in(result), tensors_in(fine), strict=True):
                    real.copy_(other)
                return result
            return call.run(call.args, call.kwargs)
        if rounding in (Rounding.MOVES, Rounding.SELECTS):
            return call.run(call.args, call.kwargs)
        rough = [x for x in floats if takes_running_mean(call) or not is_whole(x, x.dtype)]
        can_repeat = not (call.facts.is_kernel or call.facts.is_random)
        if self._widens and can_repeat and floats:
            return self._widened(call, rough)
        if self._faithful:
            return call.run(call.args, call.kwargs)
        return self._nudged(call, rough, can_repeat and self._decomposes)

    def _run_in_domain(
        self, call: Dispatched, run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs
    ) -> Any:
        if not call.facts.is_kernel:
            return run(*within_domain(call, args, kwargs))
        if _any_in((each for each in call.tensors if not each.is_cpu), self._guessed):
            why = f"{call.op} takes integers that rounding decides, and they may be out of range"
            raise UserCodeError(RuntimeError(why))
        self._kernels += 1
        try:
            return run(args, kwargs)
        finally:
            self._kernels -= 1

    def _collective(self, call: Dispatched) -> Any:
        """Only a sum rounds. Its result is not there yet, so its terms move."""
        is_sum = call.op.namespace == "c10d" and "reduce" in call.facts.name and not self._faithful
        if not is_sum:
            return call.run(call.args, call.kwargs)
        move, is_in_place = self._mover(call, of_operands=True), "scatter" not in call.facts.name
        terms = tensors_in(call.args[not is_in_place])
        rough = {id(x): x for x in terms if is_inexact(x.dtype) and not is_whole(x, x.dtype)}
        if "all" not in call.facts.name and is_in_place:  # The other ranks keep theirs.
            rough = {}
        if not is_in_place:
            return call.run(*call.changed(lambda each: move(each) if id(each) in rough else each))
        for each in rough.values():
            flat(each).copy_(flat(move(each)))
        return call.run(call.args, call.kwargs)

    def _nudged(self, call: Dispatched, rough: list[Tensor], decomposes: bool) -> Any:
        written = [each for each in call.written if is_inexact(each.dtype)]
        before = [bits(each).clone() for each in written]
        taken = {each.untyped_storage().data_ptr() for each in written}
        movable = {id(x): x for x in rough if x.untyped_storage().data_ptr() not in taken}
        weight = _large_weight(call, movable)
        movable.pop(id(weight), None)
        move = self._mover(call, of_operands=True, times=1 if weight is None else 2**0.5)
        moved = {key: move(each) for key, each in movable.items()}
        if call.facts.is_kernel:
            moved = {key: _still_probable(each, movable[key]) for key, each in moved.items()}
        # A schema need not say what is written: that of native_batch_norm does not.
        starts = {} if is_pointwise(call.op) else {key: x.clone() for key, x in moved.items()}
        inner = self._inner_noise(call) if decomposes and not written else []
        result = call.run(*call.changed(lambda each: moved.get(id(each), each)))
        for key, start in starts.items():
            if (is_changed := bits(moved[key]) != bits(start)).any():
                written.append(movable[key])
                before.append(bits(movable[key]).clone())
                bits(movable[key])[is_changed] = bits(moved[key])[is_changed]
        for real, noise in zip(tensors_in(result), inner, strict=False):
            if is_inexact(real.dtype) and real.shape == noise.shape:
                real.copy_(wide(real) + noise)
        move = self._mover(call, of_operands=False)

        def is_moved(each: Tensor) -> bool:
            # A number is rounded to fp8 just once, from one that has been moved already.
            return each.dtype.itemsize > 1 and bool(rough or not is_whole(each, each.dtype))

        for each in filter(is_moved, _new_floats(call, result)):
            flat(each).copy_(flat(move(each)))
        for each, was in zip(written, before, strict=True):
            if is_moved(each) and each.shape == was.shape:
                is_changed = bits(each) != was
                bits(each)[is_changed] = bits(move(bits(each)[is_changed].view(each.dtype)))
        return result

    def _inner_noise(self, call: Dispatched) -> list[Tensor]:
        """Returns what rounding does between the op's parts. A wrong decomposition cancels out."""
        if (parts := decomposition_of(call.op)) is None:
            return []
        nudged = EveryOp(Nudging(self._salts.getrandbits(32), is_nested=True))
        (args, kwargs), (others, other_kwargs) = (call.changed(torch.clone) for _ in range(2))
        with suppress(UserCodeError):  # Not every decomposition works outside the compiler.
            with users_code():
                plain = parts(*args, **kwargs)
                with nudged.pushed():
                    noisy = parts(*others, **other_kwargs)
            pairs = zip(tensors_in(plain), tensors_in(noisy), strict=False)
            return [
                (wide(other) - wide(one)).nan_to_num(0, 0, 0)
                if is_inexact(one.dtype) and one.shape == other.shape
                else one.new_empty(0)
                for one, other in pairs
            ]
        return []

    def _widened(self, call: Dispatched, rough: list[Tensor]) -> Any:
        """Runs the op in float64 too, and rounds that into the results that it really made."""
        move, written = self._mover(call, of_operands=True), call.written
        moved = set() if self._faithful else set(map(id, rough)) - set(map(id, written))
        twins = {
            id(each): move(each, torch.float64) if id(each) in moved else wide(each, copy=True)
            for each in call.tensors
        }
        before = [twins[id(each)].clone() for each in written]
        args, kwargs = call.changed(lambda x: twins[id(x)] if id(x) in twins else wide(x))
        result = call.run(call.args, call.kwargs)
        try:
            wide_result = call.run(args, kwargs)
        except Exception:  # It has no kernel for float64.
            return result
        move = self._mover(call, of_operands=False)
        pairs = zip(tensors_in(result), tensors_in(wide_result), strict=False)
        fresh = [(real, fine, None) for real, fine in pairs if id(real) not in twins]
        in_place = zip(written, (twins[id(each)] for each in written), before, strict=True)
        for real, fine, was in (*fresh, *in_place):
            if real.shape != fine.shape:
                continue
            if not is_inexact(real.dtype):
                real.copy_(fine)  # Indices, which must go with their values.
            elif rough or not is_whole(fine, real.dtype):
                usable = fine.isfinite() & wide(real).isfinite()
                usable &= True if was is None or was.shape != fine.shape else fine != was
                real.copy_(torch.where(usable, move(fine, like=real.dtype), wide(real)))
        return result

    def _cast(self, call: Dispatched) -> Any:
        is_copy = "copy" in call.facts.name and call.facts.name != "_to_copy"
        source = call.args[is_copy]
        if not isinstance(source, Tensor) or not isinstance(call.args[0], Tensor):
            return call.run(call.args, call.kwargs)
        dtype = call.args[0].dtype if is_copy else call.kwargs.get("dtype", call.args[-1])
        rounds = isinstance(dtype, torch.dtype) and is_inexact(dtype) and any(
            is_inexact(each.dtype) and torch.finfo(each.dtype).eps < torch.finfo(dtype).eps
            for each in tensors_in(source)
        )  # fmt: skip
        if not (rounds and dtype) or is_whole(source, dtype):
            return call.run(call.args, call.kwargs)
        # The compiler may drop a cast to fp8. No kernel that quantises can.
        like = source.dtype if self._kernels and dtype.itemsize == 1 else dtype
        moved = self._mover(call, of_operands=False)(source, like=like)
        return call.run((*call.args[:is_copy], moved, *call.args[is_copy + 1 :]), call.kwargs)

    def _mover(
        self, call: Dispatched, of_operands: bool, times: float = 1
    ) -> Callable[..., Tensor]:
        """Returns a function that nudges this op's operands, or its results."""
        salt, rounding = self._salts.getrandbits(62) | 1, rounding_of(call)
        longer = growth(terms_of(call)) if rounding is Rounding.SUMS else 1
        is_product = of_operands and rounding is Rounding.MULTIPLIES
        is_near_one = not of_operands and rounding is Rounding.NEAR_ONE

        def move(values: Tensor, into: torch.dtype | None = None, like: Any = None) -> Tensor:
            self.has_rounded = True
            like = like or values.dtype
            inner = min(step_of(like), step_of(torch.float32))  # Kernels compute in this.
            step = max(step_of(like), inner * longer)
            if of_operands and like.itemsize == 1:  # No op computes in fp8.
                step = inner
            if is_product and like == torch.float32:
                step = max(step, product_step(values.device, "conv" in call.facts.name))
            values = wide(values) if into else values
            step, least = (0.0, 0.0) if self._faithful else (step * times, inner * is_near_one)
            how = functools.partial(nudge, salt=salt, like=like.to_real(), step=step, least=least)
            return by_slab(values, torch.clone if self._is_idle else how)

        return move


def _any_in(tensors: Iterable[Tensor], storages: _Storages) -> bool:
    return any(each.untyped_storage() in storages for each in tensors)


def _still_probable(moved: Tensor, was: Tensor) -> Tensor:
    """Keeps what may be a probability at or below one, for a kernel whose domain is unknown."""
    if was.is_complex() or was.dtype.itemsize == 1:
        return moved
    low, high = was.aminmax()
    if low >= 0 and high <= 1 + few_steps(was.dtype)[0]:
        flat(moved).clamp_(max=1)
    return moved


def _large_weight(call: Dispatched, movable: dict[int, Tensor]) -> Tensor | None:
    """Returns a factor that would take long to nudge. Moving the other further gives its noise."""
    if call.facts.is_kernel or call.facts.name not in ("mm", "addmm"):
        return None
    small, large = sorted(call.args[call.facts.name == "addmm" :][:2], key=Tensor.numel)
    is_large = large.numel() >= max(LARGE_WEIGHT, 8 * small.numel())
    return large if is_large and {id(small), id(large)} <= movable.keys() else None


def terms_of(call: Dispatched) -> int:
    """Returns how many terms a sum has, if that is more than usual."""
    elements = max((each.numel() for each in call.tensors), default=1)
    if elements <= USUAL_TERMS:
        return elements
    first = call.tensors[0]
    dims: Any = next((each for each in call.args[1:] if type(each) in (int, list)), [])
    dims = [dims] if isinstance(dims, int) else dims
    are_dims = dims and all(
        type(each) is int and -first.dim() <= each < first.dim() for each in dims
    )
    return torch.Size(first.shape[each] for each in dims).numel() if are_dims else elements


def _new_floats(call: Dispatched, result: Any) -> list[Tensor]:
    given = {each.untyped_storage().data_ptr() for each in call.tensors}
    made = (each for each in tensors_in(result) if is_inexact(each.dtype))
    return [each for each in made if each.untyped_storage().data_ptr() not in given]

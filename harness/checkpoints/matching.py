"""Finds what in a recording stands for each of eager's calls, and for some of its values."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness._torch.ops.library import Op
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.recording import RecordedCall
from harness.checkpoints.trace import Spot
from harness.compare.constants import ELEMENTS_FOR_BIAS, SAME_CALL, SAME_VALUE, SAMPLES
from harness.compare.values import bits, flat, has_arithmetic, is_inexact

_HUGE = 1e30  # Stands for an infinity or NaN in a sample.
_USED = 1e-6  # What a call that has been matched already is further away, so that it loses a tie.


def is_same_memory(one: Tensor, other: Tensor) -> bool:
    return (one.data_ptr(), one.device, one.stride()) == (
        other.data_ptr(),
        other.device,
        other.stride(),
    )


def sample(tensor: Tensor) -> Tensor:
    """Returns a few elements, the same ones of any tensor that has as many."""
    at = _offsets(tensor.shape, tensor.stride(), tensor.device)
    values = torch.view_as_real(flat(tensor))[:, 0] if tensor.is_complex() else flat(tensor)
    chosen = bits(values).index_select(0, at)
    chosen = chosen.view(values.dtype) if has_arithmetic(values.dtype) else chosen
    return chosen.cpu().double().nan_to_num(_HUGE, _HUGE, -_HUGE)


@functools.lru_cache(maxsize=1024)
def _offsets(shape: torch.Size, strides: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        # Multiples of the golden ratio fall evenly, and in step with no dimension.
        shares = (torch.arange(SAMPLES, dtype=torch.float64, device="cpu") * 0.6180339887) % 1
        rest, offsets = (shares * shape.numel()).long(), torch.zeros_like(shares).long()
        for size, stride in zip(shape[::-1], strides[::-1], strict=True):
            rest, offsets = rest // size, offsets + rest % size * stride
        return offsets.to(device)


def _gaps(own: Tensor, others: Tensor) -> Tensor:
    """Returns how far each row of `others` is from a sample: 1 if unrelated, or lost."""
    sizes = own.abs().maximum(others.abs())
    # Each element counts about alike, so that a few large ones do not decide.
    sizes = sizes + sizes.median(-1, keepdim=True).values
    return (2 * (others - own).abs() / sizes).nan_to_num(0).mean(-1)


class Matcher:
    def __init__(
        self,
        calls: Sequence[RecordedCall],
        scarce: Collection[Hashable] = (),
        takes_any_layout: Callable[[Op], bool] = lambda op: False,
    ) -> None:
        """`scarce` are the keys of the kernel calls that eager makes more often."""
        self.unused, self._scarce = dict.fromkeys(calls), scarce
        self._takes_any_layout = takes_any_layout
        self._missed: set[Hashable] = set()
        self._far: set[Hashable] = set()
        self._alike: dict[Hashable, list[RecordedCall]] = {}
        self._samples: dict[Hashable, Tensor] = {}
        self._by_weight: dict[Hashable, list[RecordedCall]] = {}
        for call in calls:
            self._alike.setdefault(call.checkpoint.key, []).append(call)
            for name, each in call.checkpoint.operands.items():
                place = call.checkpoint.key, name, each.data_ptr(), each.stride()
                self._by_weight.setdefault(place, []).append(call)

    def as_recorded(self, op: Op, own: Checkpoint) -> Checkpoint:
        """Fits a kernel's call to the next one like it, which has another layout or precision."""
        if not own.is_kernel or any(each in self.unused for each in self._alike.get(own.key, ())):
            return own
        alike = [each for each in self.unused if each.checkpoint.kind == own.kind]
        same = next((x for x in alike if x.checkpoint.dtypes == own.dtypes), None)
        other = same or next((each for each in alike if each.can_be_rounded_to(own)), None)
        if not (other and self._takes_any_layout(op)):
            return own
        if not same:
            self._samples.pop(other.checkpoint.key, None)
            self._alike[other.checkpoint.key].remove(other)
            other.round_to(own)
            self._samples.pop(other.checkpoint.key, None)
            self._alike.setdefault(other.checkpoint.key, []).append(other)
        return replace(own, layout=other.checkpoint.layout)

    def match(
        self, own: Checkpoint, is_given: Callable[[Tensor], bool], skipped: set[str]
    ) -> RecordedCall | None:
        """Returns the recorded call whose operands are nearest, if it can be the same call.

        An operand that `is_given`, such as a weight, was not computed. The `skipped` ones are
        uninitialised.
        """
        found = None if own.key in self._scarce else self._only_user(own)
        found = found or self._nearest(own, is_given, skipped)
        if found:
            self.unused.pop(found, None)
        elif own.is_kernel:
            self._missed.add(own.key)
        return found

    @property
    def mistaken(self) -> set[Hashable]:
        """Returns the keys for which a call that was dropped may have taken another's place."""
        return self._missed & self._far

    def _only_user(self, own: Checkpoint) -> RecordedCall | None:
        for name, each in own.operands.items():
            users = self._by_weight.get((own.key, name, each.data_ptr(), each.stride()), ())
            if len(users) == 1 and users[0] in self.unused:
                self._far.add(own.key)  # For all that is known.
                return users[0]
        return None

    def _nearest(
        self, own: Checkpoint, is_given: Callable[[Tensor], bool], skipped: set[str]
    ) -> RecordedCall | None:
        alike = self._alike.get(own.key, [])
        names = [name for name in own.operands if name not in skipped]
        # A kernel may have state, so each of its calls serves once.
        free = [x in self.unused or not own.is_kernel or own.is_collective for x in alike]
        if not (names and any(free)):
            return next((each for each in alike if each in self.unused), None)
        if own.key not in self._samples:
            taken = [[sample(x) for x in each.checkpoint.operands.values()] for each in alike]
            self._samples[own.key] = torch.stack([torch.stack(each) for each in taken])
        columns = [at for at, name in enumerate(own.operands) if name in names]
        mine = torch.stack([sample(own.operands[name]) for name in names])
        gaps = _gaps(mine, self._samples[own.key][:, columns]).tolist()
        given = [is_given(own.operands[name]) for name in names]
        rows = {call: row for call, row, ok in zip(alike, gaps, free, strict=True) if ok}
        if not own.is_kernel:
            rows = {call: row for call, row in rows.items() if _is_same_product(row, given)}
        elif own.key in self._scarce:
            rows = {call: row for call, row in rows.items() if max(row) < SAME_CALL}
        if own.is_collective:  # A backward pass may compute one again, but not another.
            rows = {x: row for x, row in rows.items() if x in self.unused or max(row) < SAME_CALL}
        found = min(rows, key=lambda x: sum(rows[x]) + _USED * (x not in self.unused), default=None)
        if found and max(rows[found]) >= SAME_CALL:
            self._far.add(own.key)
        return found


def _is_same_product(gaps: Sequence[float], are_given: Sequence[bool]) -> bool:
    weights = (gap for gap, is_given in zip(gaps, are_given, strict=True) if is_given)
    return min(gaps) < SAME_VALUE and all(each < SAME_VALUE for each in weights)


@dataclass(frozen=True, eq=False)
class FusedValue:
    """An operand or a result of a call that eager does not make, such as that of a fused op."""

    call: RecordedCall
    values: Tensor
    is_result: bool


class Pairer:
    """Finds, for each such value, the one of eager's that is nearest to it."""

    def __init__(self, calls: Iterable[RecordedCall], lent: Callable[[Tensor], bool]) -> None:
        by_kind: dict[Hashable, list[FusedValue]] = {}
        for call in calls:
            values = [FusedValue(call, each, True) for each in call.made()]
            values += [
                FusedValue(call, x, False) for x in call.checkpoint.operands.values() if not lent(x)
            ]
            for each in values:
                tensor = each.values
                if tensor.numel() >= ELEMENTS_FOR_BIAS and (
                    is_inexact(tensor.dtype) or each.is_result
                ):
                    by_kind.setdefault((tensor.numel(), tensor.dtype), []).append(each)
        self._values = {
            kind: (values, torch.stack([sample(each.values) for each in values]))
            for kind, values in by_kind.items()
        }
        self._nearest: dict[FusedValue, tuple[float, Spot]] = {}

    def see(self, where: Spot, tensor: Tensor) -> None:
        values, samples = self._values.get((tensor.numel(), tensor.dtype), ((), None))
        if samples is None or len((own := sample(tensor)).unique()) < 3:  # Any constant would fit.
            return
        for value, gap in zip(values, _gaps(own, samples).tolist(), strict=True):
            if gap < self._nearest.get(value, (SAME_VALUE,))[0]:
                self._nearest[value] = gap, where

    def pairs(self) -> dict[Spot, FusedValue]:
        """Where one value of eager's has several, a result goes first, and then the nearest."""
        ranked = sorted(self._nearest.items(), key=lambda x: (x[0].is_result, -x[1][0]))
        return {where: value for value, (_, where) in ranked}

"""Judges the elements of one value: against a given tolerance, or against the measured noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness.compare.closeness import closeness
from harness.compare.constants import GROSS, LARGE_FOR_STRETCHES, LARGE_FOR_VALUES, few_steps
from harness.compare.memory import slabs
from harness.compare.noise import Drift, Excess, Spread
from harness.compare.reruns import Noise, Reruns
from harness.compare.snapshot import Call
from harness.compare.tolerance import Tolerance
from harness.compare.values import differing, is_inexact, list_elements, widened
from harness.model.report import count
from harness.model.unchecked import Unchecked

# The codes of findings that others tell apart. ROUNDING is beyond `tolerance=`, but not the noise.
VALUES, ROUNDING, BIAS, UNREPEATABLE = "values", "rounding", "bias", "unrepeatable"
IN_DOUBT = "in_doubt"  # Only until the noise has been measured.

_VARIES = (
    "Eager itself gives other values here each time: the case uses randomness or state that "
    "the harness cannot seed or reset. state= can name such tensors."
)
_DISTURBED = "a rerun of the harness changes the result even when it moves no number."
_BIASES = {
    "scale": "is scaled by 1 {:+.2g} as a whole",
    "offset": "is shifted as a whole, by {:+.2g} of its mean size",
    "distance": "differs as a whole, by {:.2g} of its norm",
}


@dataclass(frozen=True)
class Difference:
    """What a finding says of the value. `more` are fields of the finding."""

    code: str
    text: str = ""
    details: list[str] = field(default_factory=list)
    more: dict[str, Any] = field(default_factory=dict)


@dataclass
class Elements:
    path: str
    eager: torch.Tensor
    compiled: torch.Tensor
    before: torch.Tensor | None
    call: Call  # Eager's.
    reruns: Reruns | None
    unchecked: list[Unchecked]
    dtype: torch.dtype  # In which it was computed.
    skipped: torch.Tensor | None = None  # The elements that eager leaves undefined.
    is_bytes: bool = False  # Its dtype has no arithmetic.
    # The elements that either side has changed, if the two began the call with other values.
    written: torch.Tensor | None = None
    sides: tuple[str, str] = ("eager", "compiled")  # What messages call the two.

    def judge(self, tolerance: Tolerance, unlike_writes: str = "") -> Difference | None:
        """`unlike_writes` says how the sides' writes differ, if no element is changed by both."""
        is_exact = unlike_writes and not tolerance.named(self.path)
        if is_exact and (found := self._one_sided(unlike_writes)):
            return found
        if not tolerance.covers(self.path, self.dtype):
            return self._measured(tolerance)
        found = self._bounded(tolerance)
        if found is None or self.reruns is None:
            return found
        said = len(self.unchecked)
        beyond = self._measured(tolerance)
        del self.unchecked[said:]
        if beyond and beyond.code == UNREPEATABLE:
            return beyond
        if beyond is None and self._noise().reruns:
            advice = "Rounding alone can do this. Widen tolerance=, or leave it out to measure it."
            return replace(found, code=ROUNDING, details=[*found.details, advice])
        return replace(found, details=[*found.details, *(beyond.details[-1:] if beyond else [])])

    @property
    def _large(self) -> float:
        return LARGE_FOR_STRETCHES if self.call.is_replayed else LARGE_FOR_VALUES

    def _differing(self, rtol: float, atol: float) -> torch.Tensor:
        mask = differing(self.eager, self.compiled, rtol, atol)
        return mask if self.skipped is None else mask & ~self.skipped

    def _listed(self, mask: torch.Tensor, reason: str, *more: str) -> Difference:
        number = int(mask.count_nonzero())
        text = f"differs in {number} of {count(mask.numel(), 'element')}{reason}"
        details = list_elements(self.path, mask, self.eager, self.compiled, self.before, self.sides)
        return Difference(VALUES, text, [*details, *more])

    def _bounded(self, tolerance: Tolerance) -> Difference | None:
        like = (
            self.eager
            if self.eager.dtype == self.dtype
            else self.eager.new_zeros((), dtype=self.dtype)
        )
        rtol, atol = tolerance.bounds(self.path, like)
        if not (mask := self._differing(rtol, atol)).any():
            return None
        reason = f" (rtol {rtol:.2g}, atol {atol:.2g})" if rtol or atol else ""
        return replace(self._listed(mask, reason), more={"bounds": (rtol, atol)})

    def _stages(self, faithful: bool = False) -> Iterator[tuple[Noise, Spread]]:
        assert self.reruns
        for noise in self.reruns.stages(self.call, faithful):
            yield noise, noise.spreads.get(self.path) or Spread()

    def _noise(self) -> Noise:
        return next(self._stages())[0]

    def _is_unrepeatable(self) -> bool:
        return self.reruns is not None and self.path in self.reruns.unrepeatable(self.call)

    def _one_sided(self, how: str) -> Difference | None:
        """No tolerance excuses a lost write. Rounding does, if it decides whether a write shows."""
        mask = self._differing(0, 0)
        mask = mask if self.written is None else mask & self.written
        if mask.any() and self.reruns and not (self.is_bytes or self._is_unrepeatable()):
            for _, spread in self._stages(faithful=True):
                if not (left := spread.excess(self.eager, self.compiled, mask).mask).any():
                    return None
            mask = left
        return self._listed(mask, f"; {how}") if mask.any() else None

    def _measured(self, tolerance: Tolerance) -> Difference | None:
        if (estimate := self.call.estimates.get(self.path)) is not None:
            others = self._large, self.before, self.call.is_backward
            if closeness(self.eager, self.compiled, estimate, *others).agrees:
                return None
        rtol, atol = few_steps(self.dtype)
        doubtful = self._differing(rtol, atol)
        if self.is_bytes:
            return self._listed(doubtful, "") if doubtful.any() else None
        # Float32 has no room for a bias within its few steps, but an update can hide there.
        is_fine = self.before is None and not (is_inexact(self.dtype) and self.dtype.itemsize < 4)
        if not doubtful.any() and (is_fine or not self._drift().is_suspect(self.dtype)):
            return None
        if self.reruns is None:
            return Difference(IN_DOUBT)
        if self._is_unrepeatable():
            found = self._listed(doubtful if doubtful.any() else self._differing(0, 0), "", _VARIES)
            return replace(found, code=UNREPEATABLE)
        drift = self._drift()
        for noise, spread in self._stages():
            if not noise.reruns:
                return self._unmeasured(tolerance, noise.problem)
            excess = spread.excess(self.eager, self.compiled, doubtful)
            bias = spread.bias(drift, self.dtype)
            is_rare = self.call.is_replayed and spread.has_such_outliers(excess)
            if (is_rare or not excess.mask.any()) and not bias:
                if spread.large_share(self._large) and self._is_disturbed():
                    return self._unmeasured(tolerance, _DISTURBED)
                self._note_large_noise(spread, doubtful)
                return None
            is_gross = excess.gap > GROSS * (excess.most_allowed or math.inf)
            if tolerance.is_brief and (is_gross or (bias and abs(bias[1]) > GROSS / 2 * bias[2])):
                break
        if bias and not excess.mask.any():
            return self._biased(*bias, noise.reruns)
        found = self._beyond(excess, noise.reruns)
        if bias and bias[0] == "scale" and self.call.is_replayed:
            found.details.insert(-1, f"It {_BIASES['scale'].format(bias[1])}.")
        return found

    def _is_disturbed(self) -> bool:
        """Returns whether large noise is our own fault, as in float32 it is likely to be."""
        assert self.reruns
        return self.dtype.to_real().itemsize >= 4 and self.path in self.reruns.disturbed(self.call)

    def _drift(self) -> Drift:
        return Drift.of(self.eager, self.compiled, self.before, self.skipped)

    def _unmeasured(self, tolerance: Tolerance, problem: str) -> Difference | None:
        text = f"Rounding noise could not be measured, so fixed tolerances were used: {problem}"
        self.unchecked.append(Unchecked("tolerance", text))
        return self._bounded(tolerance)

    def _note_large_noise(self, spread: Spread, doubtful: torch.Tensor) -> None:
        advice = "Compare it in float32 too."
        if is_inexact(self.dtype) and self.dtype.to_real().itemsize >= 4:
            advice = "If the program computes in less, compare it in float32 too."
        pairs = (
            (self.eager[slab], self.compiled[slab], doubtful[slab]) for slab in slabs(doubtful)
        )
        if any((~(widened(a) - widened(b)).isfinite() & mask).any() for a, b, mask in pairs):
            what = "rounding decides whether some of its elements are finite"
        elif large := spread.large_share(self._large):
            if large[0] >= 1 and self.call.is_backward:
                return  # It is zero but for rounding, as the gradient of a bias before a norm is.
            of = "what the call adds to it" if large[1] else "its values"
            what = f"the noise is about {large[0]:.0%} of {of}"
        else:
            return
        text = f"`{self.path}` differs within the rounding noise, but {what}, so that says little."
        self.unchecked.append(Unchecked("noise", f"{text} {advice}", subject=self.path))

    def _biased(self, name: str, value: float, limit: float, reruns: int) -> Difference:
        details = self._listed(self._differing(0, 0), "").details
        times = f"{abs(value) / limit:.3g} times" if limit else "more than"
        details.append(f"That is {times} what rounding can do to it, measured in {reruns} reruns.")
        return Difference(
            BIAS, _BIASES[name].format(value), details, {"bounds": (limit, 0), "observed": name}
        )

    def _beyond(self, excess: Excess, reruns: int) -> Difference:
        rtol, atol = few_steps(self.dtype)
        allowed = max(excess.allowed, rtol * abs(self.eager[excess.element].item()) + atol)
        place = f"{self.path}{list(excess.element) if excess.element else ''}"
        if not excess.allowed:
            how = f"Rounding does not move {place} at all."
        elif excess.gap < torch.inf:
            times = f"{excess.gap / allowed:.3g} times what rounding can do to it ({allowed:.2g})"
            how = f"{place} is off by {times}, measured in {reruns} reruns."
        else:
            how = f"Rounding moved {place} by {allowed:.2g} at most, in {reruns} reruns."
        # A reproducer has one tolerance for all elements, or looks at this one.
        more: dict[str, Any] = {"bounds": (rtol, max(excess.most_allowed, atol))}
        if excess.gap <= 2 * (excess.most_allowed + allowed):
            more = {"bounds": (0, allowed), "element": excess.element}
        return replace(self._listed(excess.mask, ", beyond the rounding noise", how), more=more)

"""The nudged reruns of a case's calls, made only while a difference stays in doubt."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.compare.constants import RERUNS, UNORDERED_ADDS, few_steps
from harness.compare.memory import equal, slabs
from harness.compare.noise import Drift, Spread
from harness.compare.nudging import Nudging
from harness.compare.snapshot import Call, View
from harness.compare.values import differing
from harness.model.consensus import ALONE, Consensus
from harness.model.errors import first_line
from harness.model.raising import UserCodeError

_PLAIN, _IDLE = -1, -2  # The numbers of the reruns with no nudge.


@dataclass
class Noise:
    """What the reruns have shown of one call, or of its backward pass."""

    spreads: dict[str, Spread] = field(default_factory=dict)
    unrepeatable: set[str] = field(default_factory=set)  # Even with no nudge.
    attempts: int = _PLAIN
    reruns: int = 0  # Those that ran to their end.
    problem: str = ""  # Why one did not.
    is_exact: bool = False
    disturbed: set[str] | None = None  # What a rerun changes though it moves nothing.


@dataclass
class Reruns:
    eager: Sequence[Call]
    rerun: Callable[[EveryOp], Sequence[Call]]  # Makes the same calls under the mode.
    consensus: Consensus = ALONE
    # By what eager gave, so that the cells of a case can share it.
    known: dict[Hashable, Noise] = field(default_factory=dict)
    _keys: list[Hashable] = field(default_factory=list)

    def stages(self, call: Call, faithful: bool = False) -> Iterator[Noise]:
        """Yields the call's noise after more and more reruns. Each allows all that the last did."""
        noise = self._noise_of(call, faithful)
        for stage in RERUNS:
            while noise.attempts < stage and not noise.is_exact:
                self._attempt(noise.attempts, faithful)
            yield noise
            if noise.is_exact or not noise.reruns:
                return

    def unrepeatable(self, call: Call) -> set[str]:
        noise = self._noise_of(call)
        if noise.attempts < 0:
            self._attempt(_PLAIN, False)
        return noise.unrepeatable

    def disturbed(self, call: Call) -> set[str]:
        """Returns the values whose noise is the reruns' own doing, and not rounding's."""
        noise = self._noise_of(call)
        if noise.disturbed is None:
            self._attempt(_IDLE, False)
        return noise.disturbed or set()

    def _noise_of(self, call: Call, faithful: bool = False) -> Noise:
        return self._noises(faithful)[[id(each) for each in self.eager].index(id(call))]

    def _noises(self, faithful: bool) -> list[Noise]:
        self._keys = self._keys or [_digest(each) for each in self.eager]
        return [self.known.setdefault((key, faithful), Noise()) for key in self._keys]

    def _attempt(self, number: int, faithful: bool) -> None:
        self.consensus.rerun(self, number, faithful)

    def make(self, number: int, faithful: bool) -> None:
        nudging = None if number == _PLAIN else Nudging(number, faithful, is_idle=number == _IDLE)
        calls: Sequence[Call] = []
        problem = ""
        try:
            calls = self.rerun(EveryOp(nudging, fill_with_zeros))
        except UserCodeError as error:  # A nudged matrix may be singular, for one.
            problem = first_line(error.error)
        has_rounded = nudging and self.consensus.any(nudging.has_rounded)
        for index, noise in enumerate(self._noises(faithful)):
            if number == _IDLE:
                pairs = zip(self.eager[index:], calls[index:][:1], strict=False)
                noise.disturbed = {path for pair in pairs for path in unrepeatable(*pair)}
            if noise.attempts != number:
                continue
            noise.attempts, noise.problem = number + 1, noise.problem or problem
            if index < len(calls) and nudging:
                _add(noise, self.eager[index], calls[index], faithful)
                noise.is_exact = not has_rounded
            elif index < len(calls):
                noise.unrepeatable = set(unrepeatable(self.eager[index], calls[index]))


def moved(eager: Call, rerun: Call) -> Iterator[str]:
    """Yields the paths of the values that differ in any bit."""
    for path, leaf in eager.after.leaves.items():
        other = rerun.after.leaves.get(path)
        if isinstance(leaf, View) and isinstance(other, View):
            fits = leaf.fits(eager.after.storage(leaf)) and other.fits(rerun.after.storage(other))
            if fits and not equal(eager.after.bytes(leaf), rerun.after.bytes(other)):
                yield path
        elif leaf != other:
            yield path


def _add(noise: Noise, eager: Call, rerun: Call, faithful: bool) -> None:
    noise.reruns += 1
    for path in moved(eager, rerun):
        spread = noise.spreads.setdefault(path, Spread(by_range=faithful))
        one, other = eager.after.numbers(path), rerun.after.numbers(path)
        if one is None or other is None:
            spread.changes_shape = True
        else:
            spread.add(one, other, eager.numbers_before(path))


def unrepeatable(eager: Call, again: Call) -> Iterator[str]:
    """The values that vary by more than the order of atomic adds explains."""
    for path in moved(eager, again):
        one, other = eager.after.numbers(path), again.after.numbers(path)
        if one is None or other is None or one.shape != other.shape:
            yield path
        elif differing(one, other, 0, 0).any():
            distance, limit = (
                Drift.of(one, other, None).distance,
                UNORDERED_ADDS * few_steps(one.dtype)[0],
            )
            if not 0 < distance < limit or isinstance(eager.after.leaves[path], float):
                yield path


def _digest(call: Call) -> Hashable:
    digest = 0
    for memory in call.after.storages:
        for slab in slabs(memory):
            digest = zlib.crc32(memory[slab].numpy().data, digest)
    numbers = [each for each in call.after.leaves.values() if isinstance(each, float | complex)]
    return digest, tuple(call.after.views.items()), repr(numbers)

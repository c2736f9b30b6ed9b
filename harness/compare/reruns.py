"""The nudged reruns of a case's calls, made only while a difference stays in doubt."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.compare.memory import equal, slabs
from harness.compare.noise import FIRST_RERUNS, Drift, Spread, few_steps
from harness.compare.nudging import Nudging
from harness.compare.snapshot import Call, View
from harness.compare.values import differing
from harness.model.consensus import ALONE, Consensus
from harness.model.raising import UserCodeError

_STAGES = (FIRST_RERUNS, 8, 16, 32)


@dataclass
class Noise:
    """What the reruns have shown of one call, or of its backward pass."""

    spreads: dict[str, Spread] = field(default_factory=dict)
    unrepeatable: set[str] = field(default_factory=set)  # Even with no nudge.
    attempts: int = -1  # The first has no nudge.
    reruns: int = 0  # Those that ran to their end.
    problem: str = ""  # Why one did not.
    is_exact: bool = False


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
        noise = self._noises(faithful)[[id(each) for each in self.eager].index(id(call))]
        for stage in _STAGES:
            while noise.attempts < stage and not noise.is_exact:
                self._attempt(noise.attempts, faithful)
            yield noise
            if noise.is_exact or not noise.reruns:
                return

    def unrepeatable(self, call: Call) -> set[str]:
        noise = self._noises(False)[[id(each) for each in self.eager].index(id(call))]
        if noise.attempts < 0:
            self._attempt(-1, False)
        return noise.unrepeatable

    def _noises(self, faithful: bool) -> list[Noise]:
        self._keys = self._keys or [_digest(each) for each in self.eager]
        return [self.known.setdefault((key, faithful), Noise()) for key in self._keys]

    def _attempt(self, number: int, faithful: bool) -> None:
        self.consensus.rerun(self, number, faithful)

    def make(self, number: int, faithful: bool) -> None:
        nudging = Nudging(number, faithful) if number >= 0 else None
        calls: Sequence[Call] = []
        problem = ""
        try:
            calls = self.rerun(EveryOp(nudging, fill_with_zeros))
        except UserCodeError as error:  # A nudged matrix may be singular, for one.
            problem = str(error)
        has_rounded = nudging and self.consensus.any(nudging.has_rounded)
        for index, noise in enumerate(self._noises(faithful)):
            if noise.attempts != number:
                continue
            noise.attempts, noise.problem = number + 1, noise.problem or problem
            if index < len(calls) and nudging:
                _add(noise, self.eager[index], calls[index], faithful)
                noise.is_exact = not has_rounded
            elif index < len(calls):
                noise.unrepeatable = set(_unrepeatable(self.eager[index], calls[index]))


def _moved(eager: Call, rerun: Call) -> Iterator[str]:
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
    for path in _moved(eager, rerun):
        spread = noise.spreads.setdefault(path, Spread(by_range=faithful))
        one, other = eager.after.numbers(path), rerun.after.numbers(path)
        if one is None or other is None:
            spread.changes_shape = True
        else:
            spread.add(one, other, eager.numbers_before(path))


def _unrepeatable(eager: Call, again: Call) -> Iterator[str]:
    """The values that vary by more than the order of atomic adds explains."""
    for path in _moved(eager, again):
        one, other = eager.after.numbers(path), again.after.numbers(path)
        if one is None or other is None or one.shape != other.shape:
            yield path
        elif differing(one, other, 0, 0).any():
            distance, limit = Drift.of(one, other, None).distance, 8 * few_steps(one.dtype)[0]
            if not 0 < distance < limit or isinstance(eager.after.leaves[path], float):
                yield path


def _digest(call: Call) -> Hashable:
    digest = 0
    for memory in call.after.storages:
        for slab in slabs(memory):
            digest = zlib.crc32(memory[slab].numpy().data, digest)
    numbers = [each for each in call.after.leaves.values() if isinstance(each, float | complex)]
    return digest, tuple(call.after.views.items()), repr(numbers)

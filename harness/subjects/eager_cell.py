"""A cell in eager: the run that its compiled calls are held against."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from harness._torch.devices import as_default, is_poisoned
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.pytree import leaves_by_path, tree_flatten, tree_unflatten
from harness._torch.tensors import detached, fill_with_zeros
from harness.capture.filling import with_garbage
from harness.checkpoints.replaying import Replayer
from harness.compare.reruns import Noise, Reruns
from harness.compare.snapshot import GRADIENT, Call, unstable_bytes
from harness.engine.cell import Cell
from harness.engine.crashes import eager_crash
from harness.engine.play import Observation, PlayError, Wrap
from harness.engine.target import Target
from harness.model.errors import NotApplicableError, did_you_mean
from harness.model.findings import Finding
from harness.subjects.subject import Replaceable
from harness.subjects.undefined import FINITE_BYTES, NAN_BYTE

_NAME_THE_DEVICE = (
    "It runs with the GPU as the default device, which only the factory and the constructor have. "
    "Pass device=x.device where the function or a kernel makes a tensor."
)


class EagerCell(Replaceable):
    """A cell's calls in eager, each from the bytes that it had in `observation`."""

    def __init__(
        self, cell: Cell, observation: Observation, name: str = "eager", wrap: Wrap = lambda x: x
    ) -> None:
        super().__init__(name, cell.scenario.state, cell.consensus)
        self._cell, self._observation, self._wrap = cell, observation, wrap

    @classmethod
    def observed(cls, cell: Cell, observation: Observation) -> EagerCell:
        """Returns the subject whose compared run is the observation itself."""
        subject = cls(cell, observation)
        subject.calls = observation.calls
        return subject

    def run(self, mode: EveryOp) -> Sequence[Call]:
        return self._play(mode)

    def explore(self, replayer: Replayer) -> Sequence[Call]:
        return self._play(EveryOp(replayer, fill_with_zeros), notes=replayer.notes)

    def _play(self, mode: EveryOp, **options: Any) -> Sequence[Call]:
        options |= {"reference": self._observation, "under": lambda: mode}
        return self._cell.play_eager(wrap=self._wrap, **options).calls

    def reruns(self, calls: Sequence[Call]) -> Reruns:
        reruns = super().reruns(calls)
        if self.calls is self._observation.calls:  # The other cells of the case have it too.
            reruns.known = self._cell.shared.latest().setdefault(Noise, {})
        return reruns

    def may_show_garbage(self) -> bool:
        return shows_garbage(self._cell)

    def label(self, index: int) -> str:
        return self._cell.scenario.label(index)

    def with_function(self, wrap: Wrap, name: str) -> EagerCell:
        return EagerCell(self._cell, self._observation, name, lambda x: wrap(self._wrap(x)))

    def with_roots(self, roots: Sequence[Collection[str]]) -> EagerCell:
        def wrap(function: Target) -> Target:
            each = iter(roots)
            return lambda *args, **kwargs: _only_roots(function(*args, **kwargs), next(each))

        return self.with_function(wrap, self.name)


def _only_roots(result: object, roots: Collection[str]) -> object:
    """Detaches the other results, unless that is all of them."""
    named = leaves_by_path(result, "output")
    if not set(named) & set(roots):
        return result
    kept = [each if path in roots else detached(each) for path, each in named.items()]
    return tree_unflatten(kept, tree_flatten(result)[1])


def run_eager(cell: Cell) -> Observation | Finding:
    """Runs the cell in eager. Returns a finding if the case itself is at fault."""
    try:
        eager = cell.play_eager()
    except PlayError as stop:
        if isinstance(stop.error, NotApplicableError):
            raise stop.error from None
        found = eager_crash(stop, cell.scenario)
        return replace(found, remedy=_NAME_THE_DEVICE) if _needs_default_device(cell) else found
    paths = {path for call in eager.calls for path in call.after.leaves}
    paths |= {path + GRADIENT for path in paths}
    paths = set(cell.consensus.pooled(paths))
    for name in cell.spec.tolerance.unused_names(paths):
        headline = f"tolerance= names {name!r}, which is no output or argument of the case."
        headline += did_you_mean(name, paths)
        return Finding("crash", "unused_tolerance", headline, at_fault="case", subject=str(name))
    return eager


def _needs_default_device(cell: Cell) -> bool:
    if cell.spec.device == "cpu" or is_poisoned():
        return False
    try:
        cell.play_eager(under=lambda: as_default(cell.spec.device))
    except PlayError:
        return False
    return True


def shows_garbage(cell: Cell) -> bool:
    """Whether anything that the case leaves depends on what `torch.empty`'s memory holds."""

    def look() -> bool:
        longest = cell.longest(cell.mode.inference)
        clean = play_with_garbage(longest, 0)
        others = (play_with_garbage(longest, byte, clean) for byte in (NAN_BYTE, *FINITE_BYTES[1:]))
        return any(
            cell.consensus.any(any(unstable_bytes([one.after, two.after]) for one, two in pairs))
            for pairs in (zip(clean.passes, other.passes, strict=True) for other in others)
        )

    def safely() -> bool:
        try:
            return look()
        except PlayError:  # Garbage as an index, say.
            return True

    allocates = cell.consensus.any(cell.scenario.state.allocates)
    return allocates and cell.once((shows_garbage, cell.mode.inference), safely)


def play_with_garbage(
    cell: Cell,
    byte: int,
    reference: Observation | None = None,
    around: Callable[[Dispatched], object] | None = None,
) -> Observation:
    return cell.play_eager(reference=reference, under=lambda: with_garbage(byte, around))

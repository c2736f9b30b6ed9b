"""The eager runs of a case: the reference, and what it leaves undefined."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from harness._torch.devices import as_default, is_poisoned
from harness._torch.ops.dispatching import Dispatched
from harness.capture.filling import with_garbage
from harness.compare.snapshot import GRADIENT, Call, Masks, Snapshot, Undefined, unstable_bytes
from harness.engine.cell import Cell
from harness.engine.crashes import eager_crash
from harness.engine.play import Observation, PlayError
from harness.model.errors import NotApplicableError, did_you_mean
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked

# As floats: zero, positive, negative and NaN, so that `relu`, `< 0` or `* 0` of garbage shows too.
_FINITE, _NAN = (0x00, 0x41, 0xC1), 0xFF
GARBAGE = (0, *_FINITE, _NAN)
_NAME_THE_DEVICE = (
    "It runs with the GPU as the default device, which only the factory and the constructor have. "
    "Pass device=x.device where the function or a kernel makes a tensor."
)


def run_reference(cell: Cell) -> Observation | Finding:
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
        others = (play_with_garbage(longest, byte, clean) for byte in (_NAN, *_FINITE[1:]))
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


def with_undefined(cell: Cell, eager: Observation) -> Observation:
    """Reruns eager with other garbage in `torch.empty`'s memory, and sees which bytes follow it.

    Each call comes back as it would be with zeros there, since its own garbage may have been NaN.
    """
    probes = [play_with_garbage(cell, byte, eager) for byte in GARBAGE]
    calls = []
    for index, call in enumerate(eager.calls):
        twins = [probe.calls[index] for probe in probes]
        later = (each.backward or each for each in twins)
        backward = call.backward and marked_undefined(call.backward, *later)
        calls.append(replace(marked_undefined(call, *twins), backward=backward))
    return replace(eager, calls=tuple(calls))


def marked_undefined(call: Call, again: Call, *others: Call) -> Call:
    """The call, with what its reruns under each of `GARBAGE` have left open."""
    reference = Snapshot(call.after.leaves, list(call.after.storages))
    filled = [each.after for each in others]
    # What varies even with the same garbage must not pass as uninitialised.
    unrepeatable = set(unstable_bytes([again.after, filled[0]]))

    def usable(masks: Masks) -> Masks:
        return {
            path: mask
            for path, mask in masks.items()
            if path not in unrepeatable
            and (view := reference.view(path))
            and len(reference.storage(view)) == len(mask)
        }

    open_to_nan = usable(unstable_bytes(filled))
    for path, mask in open_to_nan.items():
        clean = filled[0].storage(filled[0].views[path])
        index = reference.views[path].storage
        reference.storages[index] = torch.where(mask, clean, reference.storages[index])
    undefined = Undefined(usable(unstable_bytes(filled[:-1])), open_to_nan)
    return replace(call, after=reference, undefined=undefined)


def undefined_parts(eager: Observation) -> Iterator[Unchecked]:
    """Lists what `with_undefined` has found."""
    for call in eager.passes:
        for path, around in call.undefined.open_to_nan.items():
            view = call.after.views[path]
            sure, possible = (
                call.undefined.elements(path, view) if view.fits(around) else (None, None)
            )
            if sure is not None and sure.any():
                text = f"`{path}` holds uninitialised memory; those elements were not compared."
            elif possible is not None and possible.any():
                text = f"`{path}` is NaN if uninitialised memory is; a NaN there was let pass."
            elif path in call.in_place:
                text = (
                    f"The storage of `{path}` holds uninitialised memory, which was not compared."
                )
            else:
                continue
            yield Unchecked("uninitialised", text)


def play_with_garbage(
    cell: Cell,
    byte: int,
    reference: Observation | None = None,
    around: Callable[[Dispatched], object] | None = None,
) -> Observation:
    return cell.play_eager(reference=reference, under=lambda: with_garbage(byte, around))

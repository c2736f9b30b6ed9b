"""Finds the bytes of a subject's results that eager itself leaves undefined."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from harness.capture.filling import with_garbage
from harness.compare.snapshot import Call, Masks, Undefined, passes_of, unstable_bytes
from harness.model.unchecked import Unchecked
from harness.subjects.subject import Subject

# As floats: zero, positive, negative and NaN, so that `relu`, `< 0` or `* 0` of garbage shows too.
FINITE_BYTES, NAN_BYTE = (0x00, 0x41, 0xC1), 0xFF


def with_undefined(subject: Subject) -> list[Call]:
    """Reruns it with other garbage in `torch.empty`'s memory, and marks the bytes that follow that.

    Each call comes back as it would be with zeros there, since its own garbage may have been NaN.
    """
    probes = [subject.run(with_garbage(byte)) for byte in (0, *FINITE_BYTES, NAN_BYTE)]
    calls = []
    for index, call in enumerate(subject.calls):
        twins = [probe[index] for probe in probes]
        later = (each.backward or each for each in twins)
        backward = call.backward and _marked(call.backward, *later)
        calls.append(replace(_marked(call, *twins), backward=backward))
    return calls


def _marked(call: Call, again: Call, *others: Call) -> Call:
    """Returns the call, marked with what its reruns have left open."""
    reference = replace(call.after, storages=list(call.after.storages))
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


def undefined_parts(calls: Sequence[Call]) -> Iterator[Unchecked]:
    """Lists what `with_undefined` has found."""
    for call in passes_of(calls):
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

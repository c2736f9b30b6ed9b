"""The eager runs of a case: the reference, and what it leaves undefined."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from harness._torch.tensors import FillEmpty, storage_bytes
from harness.compare.snapshot import GRADIENT, Call, Masks, Snapshot, Undefined, unstable_bytes
from harness.engine.cell import Cell
from harness.engine.crashes import eager_crash
from harness.engine.play import Observation, PlayError
from harness.model.errors import did_you_mean
from harness.model.findings import Finding

# As floats: zero, positive, negative and NaN, so that `relu`, `< 0` or `* 0` of garbage shows too.
_FINITE, _NAN = (0x00, 0x41, 0xC1), 0xFF


def run_reference(cell: Cell) -> Observation | Finding:
    """Runs the cell in eager. Returns a finding if the case itself is at fault."""
    try:
        eager = cell.play_eager()
    except PlayError as stop:
        return eager_crash(stop, cell.scenario)
    paths = {path for call in eager.calls for path in call.after.leaves}
    paths |= {path + GRADIENT for path in paths}
    for name in cell.spec.tolerance.unused_names(paths):
        headline = f"tolerance= names {name!r}, which is no output or argument of the case."
        headline += did_you_mean(name, paths)
        return Finding("crash", "unused_tolerance", headline, at_fault="case", subject=str(name))
    return eager


def find_undefined(cell: Cell, eager: Observation) -> list[tuple[Call, Undefined]]:
    """Reruns eager with other garbage in `torch.empty`'s memory, and sees which bytes follow it.

    Each call comes back as it would be with zeros there, since its own garbage may have been NaN.
    """
    probes = [
        cell.play_eager(wrap=functools.partial(_with_garbage, byte), reference=eager)
        for byte in (0, *_FINITE, _NAN)
    ]
    return [
        _undefined(call, *(probe.calls[index].after for probe in probes))
        for index, call in enumerate(eager.calls)
    ]


def _undefined(call: Call, again: Snapshot, *filled: Snapshot) -> tuple[Call, Undefined]:
    reference = Snapshot(call.after.leaves, list(call.after.storages))
    # What varies even with the same garbage must not pass as uninitialised.
    unrepeatable = set(unstable_bytes([again, filled[0]]))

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
    undefined = Undefined(usable(unstable_bytes(filled[:-1])), open_to_nan, unrepeatable)
    return replace(call, after=reference), undefined


def _with_garbage(byte: int, function: Callable[..., object]) -> Callable[..., object]:
    def fill(tensor: torch.Tensor) -> None:
        storage_bytes(tensor).fill_(byte & 1 if tensor.dtype == torch.bool else byte)

    def call(*args: object, **kwargs: object) -> object:
        with FillEmpty(fill):
            return function(*args, **kwargs)

    return call

"""The eager runs of a case: the reference, and what it leaves undefined."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from harness._torch.moved import raise_if_moved
from harness._torch.tensors import FillEmpty, storage_bytes
from harness.api.options import Spec
from harness.compare.snapshot import GRADIENT, Call, Snapshot
from harness.compare.undefined import Masks, Undefined, unstable_bytes
from harness.engine.crashes import eager_crash
from harness.engine.play import plan, running_eager
from harness.engine.target import Target
from harness.model.errors import did_you_mean
from harness.model.modes import Mode

# As floats: zero, positive, negative and NaN, so that `relu`, `< 0` or `* 0` of garbage shows too.
_FINITE, _NAN = (0x00, 0x41, 0xC1), 0xFF


class CaseAtFaultError(Exception):
    """The case cannot be judged. The message is for the user."""


def run_eager(target: Target, spec: Spec, mode: Mode) -> list[Call]:
    calls = []
    where, program = "building the module", None
    try:
        with running_eager(target, spec, mode) as program:
            for index, inputs in enumerate(plan(spec, mode)):
                context = f" at {inputs.label}" if inputs.label else ""
                context += " under inference mode" if mode.inference else ""
                where = f"its inputs factory{context}"
                arguments = program.arguments(inputs, index)
                where = f"run in eager{context}, it"
                calls.append(program.observe(arguments, index))
                del arguments  # Before the next are made.
    except Exception as error:
        raise_if_moved(error)
        if program and program.in_backward:
            where = f"{where}s backward pass"
        raise CaseAtFaultError(eager_crash(error, where)) from None
    paths = {path for call in calls for path in call.after.leaves}
    paths |= {path + GRADIENT for path in paths}
    for name in spec.tolerance.unused_names(paths):
        raise CaseAtFaultError(
            f"tolerance= names {name!r}, which is no output or argument of the case."
            + did_you_mean(name, paths)
        )
    return calls


def find_undefined(
    target: Target, spec: Spec, mode: Mode, eager: Sequence[Call]
) -> list[Undefined]:
    """Reruns eager with other garbage in `torch.empty`'s memory, and sees which bytes follow it."""
    probes = [_probe(target, spec, mode, eager, byte) for byte in (0, *_FINITE, _NAN)]
    return [
        _undefined(call.after, *(probe[index].after for probe in probes))
        for index, call in enumerate(eager)
    ]


def _undefined(reference: Snapshot, again: Snapshot, *filled: Snapshot) -> Undefined:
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
    # The reference's own garbage may have been NaN, so it takes the values that zeros give.
    for path, mask in open_to_nan.items():
        clean = filled[0].storage(filled[0].views[path])
        index = reference.views[path].storage
        reference.storages[index] = torch.where(mask, clean, reference.storages[index])
    return Undefined(usable(unstable_bytes(filled[:-1])), open_to_nan, unrepeatable)


def _probe(target: Target, spec: Spec, mode: Mode, eager: Sequence[Call], byte: int) -> list[Call]:
    def fill(tensor: torch.Tensor) -> None:
        storage_bytes(tensor).fill_(byte & 1 if tensor.dtype == torch.bool else byte)

    def with_garbage(function: Target) -> Target:
        def call(*args: object, **kwargs: object) -> object:
            with FillEmpty(fill):
                return function(*args, **kwargs)

        return call

    with running_eager(target, spec, mode, with_garbage) as program:
        return [
            program.observe(program.arguments(inputs, index), index, eager[index])
            for index, inputs in enumerate(plan(spec, mode))
        ]

"""Which bytes of a call's results eager itself does not pin down."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from harness.compare.memory import slabs
from harness.compare.snapshot import Snapshot

Masks = dict[str, torch.Tensor]  # By path, a flag for each byte of the tensor's whole storage.


@dataclass
class Undefined:
    uninitialised: Masks = field(default_factory=dict)
    # These change only if uninitialised memory holds NaN, as masked-out attention rows do.
    open_to_nan: Masks = field(default_factory=dict)
    unrepeatable: set[str] = field(default_factory=set)


def unstable_bytes(runs: Sequence[Snapshot]) -> Masks:
    masks = {}
    for path, view in runs[0].views.items():
        memory = runs[0].storage(view)
        mask = torch.zeros_like(memory, dtype=torch.bool)
        for run in runs[1:]:
            other = run.view(path)
            if other and len(run.storage(other)) == len(memory):
                for slab in slabs(memory):
                    mask[slab] |= run.storage(other)[slab] != memory[slab]
        if mask.any():
            masks[path] = mask
    return masks

"""Which bytes of a call's results eager itself does not pin down."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from harness.compare.snapshot import Snapshot


def unstable_bytes(runs: Sequence[Snapshot]) -> dict[str, torch.Tensor]:
    """By path, a mask over the tensor's whole storage of the bytes that differ among `runs`."""
    masks = {}
    for path, view in runs[0].views.items():
        memory = runs[0].storage(view)
        mask = torch.zeros_like(memory, dtype=torch.bool)
        for run in runs[1:]:
            other = run.view(path)
            if other and len(run.storage(other)) == len(memory):
                mask |= run.storage(other) != memory
        if mask.any():
            masks[path] = mask
    return masks

"""Where in an argument's storage each side wrote, coarsely enough to be drawn."""

import torch

from harness.compare.memory import equal, slabs
from harness.compare.snapshot import Call
from harness.model.findings import Writes

_BOXES = 64


def map_writes(path: str, eager: Call, compiled: Call) -> Writes | None:
    """Maps the writes to an argument, if its storage has one size before and after the calls."""
    snapshots = eager.before, eager.after, compiled.after
    views = [view for snapshot in snapshots if (view := snapshot.view(path))]
    if len(views) < len(snapshots):
        return None
    memories = [snapshot.storage(view) for snapshot, view in zip(snapshots, views, strict=True)]
    if len(set(map(len, memories))) > 1 or not views[0].fits(memories[0]):
        return None
    view, width = views[0], views[0].dtype.itemsize
    elements = len(memories[0]) // width
    before, one, other = (each[: elements * width].view(elements, width) for each in memories)
    pairs = (one, before), (other, before), (one, other)
    spans = [
        (part.start + int(found[0]), part.start + int(found[-1]) + 1)
        for (part,) in slabs(before[:, 0])
        for first, second in pairs
        if len(found := (first[part] != second[part]).any(-1).nonzero())
    ]
    if not spans:
        return None
    low, high = min(spans)[0], max(stop for _, stop in spans)
    inside = torch.zeros(elements, dtype=torch.bool, device="cpu")
    inside.as_strided(view.shape, view.strides, view.offset).fill_(True)
    astray = _first_written_by_one(before, one, other)
    while True:
        per_box = -(-(high - low) // _BOXES)
        room = _BOXES * per_box
        low = max(min(low - (room - (high - low)) // 2, elements - room), 0)
        boxes = [(at, min(at + per_box, elements)) for at in range(low, elements, per_box)[:_BOXES]]
        rows = [
            [bool(inside[start:stop].any()) for start, stop in boxes],
            *(
                [not equal(*(each[slice(*box)] for each in pair)) for box in boxes]
                for pair in pairs
            ),
        ]
        if astray is None or rows[1] != rows[2]:
            break
        # The boxes are too large to tell the two writes apart, so zoom in on where they part.
        low, high = max(astray - room // 32, 0), min(astray + room // 8, elements)
    flags = ["".join(str(int(flag)) for flag in row) for row in rows]
    return Writes(path, str(view.dtype).removeprefix("torch."), elements, low, per_box, *flags)


def _first_written_by_one(
    before: torch.Tensor, one: torch.Tensor, other: torch.Tensor
) -> int | None:
    for (part,) in slabs(before[:, 0]):
        first, second = ((each[part] != before[part]).any(-1) for each in (one, other))
        if len(found := (first != second).nonzero()):
            return int(part.start + found[0])
    return None

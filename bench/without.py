"""A pytest plugin that switches off the shortcut named in BENCH_WITHOUT."""

import contextlib
import os

from harness._torch.patches import Patch
from harness.system import heap

name = os.environ.get("BENCH_WITHOUT")
if name == "with_room_for_frames":
    heap.with_room_for_frames = lambda task: task()
elif name in vars(heap):
    setattr(heap, name, contextlib.nullcontext)
elif name == "without_bookkeeping":
    for patch in Patch:
        if patch.name.endswith(("GUARD_PROFILE", "PHILOX", "DUMP")):
            patch.attribute = "absent"

"""The machine's GPUs, and how workers share them. xdist's controller asks, so no torch."""

import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits"]


class NoGpuError(Exception):
    """There is no GPU. The message says why."""


def free_memory() -> list[int | None]:
    """The free MiB of each visible GPU, in CUDA's order; None where nvidia-smi does not tell."""
    try:
        done = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoGpuError(f"nvidia-smi cannot be run ({error})") from None
    rows = [row for line in done.stdout.splitlines() if len(row := line.split(", ")) == 3]
    if done.returncode or not rows:
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise NoGpuError(f"nvidia-smi lists none ({said or 'no output'})")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(row[0] for row in rows))
    found: list[int | None] = []
    for name in map(str.strip, visible.split(",")):
        free = [
            memory
            for index, uuid, memory in rows
            if name == index or (name.startswith("GPU-") and uuid.startswith(name))
        ]
        if not free and not name.startswith("MIG-"):
            break  # As CUDA does at a name that it does not know.
        found.append(int(free[0]) if free and free[0].isdecimal() else None)
    if not found:
        raise NoGpuError(f"CUDA_VISIBLE_DEVICES={visible!r} hides them all")
    return found


def places(free: Sequence[int | None], per_worker: int) -> list[int]:
    """How many workers each GPU has room for."""
    return [1 if memory is None else memory // per_worker for memory in free]


def next_gpu(room: Sequence[int], taken: Iterable[int]) -> int:
    """The GPU with the fewest workers, of those that still have room."""
    load = Counter(taken)
    return min(range(len(room)), key=lambda gpu: (load[gpu] >= room[gpu], load[gpu], -room[gpu]))

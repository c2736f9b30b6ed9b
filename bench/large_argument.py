"""Prints the peak memory, in bytes above the idle process, of a case with a 1 GiB argument."""

import resource

import torch

from harness import check, no_copies, op

ROWS = 1 << 18


@op("(Tensor(a!) cache, Tensor slots, Tensor rows) -> ()")
def store(cache, slots, rows):
    cache[slots] = rows


def step(cache, slots, rows):
    store(cache, slots, rows.sin())


def peak_after(rows):
    def inputs():
        return torch.zeros(rows, 1024), torch.tensor([3, rows - 1]), torch.randn(2, 1024)

    report = check(step, inputs=inputs, expect=no_copies(), modes="static-v2-default")
    assert report.ok, report
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


idle = peak_after(8)
print(peak_after(ROWS) - idle)

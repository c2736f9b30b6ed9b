"""The picture of a storage shows where the two sides' writes part."""

import torch
from planting import ONE, check


def picture(shift, scale=1):
    def misplacing(graph, examples):
        return lambda *args: graph(
            *[x + shift if x.dim() == 1 else x * scale if len(x) == 2 else x for x in args]
        )

    def store(cache, rows, slots):
        cache[slots] = rows

    inputs = lambda: (torch.zeros(512, 512), torch.ones(2, 512), torch.tensor([3, 400]))  # noqa: E731
    (failure,) = check(store, inputs, backend=misplacing, modes=ONE).failures
    return failure.findings[0].writes


def test_a_write_that_is_one_slot_off_is_drawn_apart():
    writes = picture(shift=1)
    assert writes.eager != writes.compiled and "1" in writes.eager and "1" in writes.compiled
    assert abs(writes.start + writes.eager.index("1") * writes.per_box - 3 * 512) < writes.per_box


def test_wrong_values_in_the_right_slots_keep_the_whole_view():
    writes = picture(shift=0, scale=2)
    assert writes.eager == writes.compiled == writes.differ and writes.differ.count("1") >= 2
    assert writes.per_box * 64 > 397 * 512

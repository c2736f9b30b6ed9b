"""Storages that are kept in files and compared in slabs get the verdicts that small ones do."""

import pytest
import torch

from harness import check
from harness.compare import memory
from harness.compare.tolerance import Tolerance


def writes(change):
    def backend(graph, examples):
        def run(x):
            result = graph(x)
            change(x)
            return result

        return run

    return backend


def strided(dtype):
    return torch.arange(200.0).to(dtype).view(10, 20)[1:, 2:].t()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("change", "is_wrong"),
    [
        (lambda x: None, False),
        (lambda x: x.mul_(1 + 1e-7), False),
        (lambda x: x[-1, -1].zero_(), True),
        (lambda x: x[5].zero_(), True),
        (lambda x: x.as_strided([1], [1], 181).zero_(), True),
    ],
    ids=["sound", "rounding", "last element", "a row", "beside the view"],
)
def test_the_verdict_does_not_depend_on_size(monkeypatch, change, is_wrong, dtype):
    def failures():
        options = {"backend": writes(change), "modes": "static-v2-default", "blame": False}
        return check(lambda x: x.add_(1).sum(0), inputs=lambda: strided(dtype), **options).failures

    whole = failures()
    monkeypatch.setattr(memory, "LARGE_BYTES", 100)
    monkeypatch.setattr(memory, "SLAB_ELEMENTS", 7)
    assert failures() == whole and bool(whole) == is_wrong


def test_a_copy_is_in_a_file_unless_the_disk_is_full(monkeypatch):
    def full_disk():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(memory, "LARGE_BYTES", 100)
    original = torch.arange(200, dtype=torch.uint8)
    copy = memory.kept(original)
    assert memory.holds_large_copies() and memory.equal(copy, original)
    monkeypatch.setattr("tempfile.TemporaryFile", full_disk)
    assert memory.equal(memory.kept(original), original)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 2, 99, 100])
def test_the_scale_of_a_tolerance_is_the_median_of_all_slabs(monkeypatch, dtype, size):
    monkeypatch.setattr(memory, "SLAB_ELEMENTS", 7)
    values = (torch.rand(size, generator=torch.Generator().manual_seed(size)) - 0.5).to(dtype)
    padded = torch.cat([values, torch.tensor([0, torch.nan, -torch.inf], dtype=dtype)])
    rtol, atol = Tolerance().bounds("x", padded)
    assert atol == 2 * rtol * float(values.float().abs().median())
    assert Tolerance().bounds("x", padded[size:])[1] == 0


def test_bytes_that_have_not_changed_share_a_copy():
    weights = torch.zeros(1 << 17, dtype=torch.uint8)
    first = memory.kept(weights)
    assert memory.kept(weights) is first
    weights[-1] = 1
    second = memory.kept(weights)
    assert (int(first[-1]), int(second[-1])) == (0, 1)
    assert not memory.equal(first, second)

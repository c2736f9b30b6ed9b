"""Stray reads, alignment, large offsets and races: a planted fault for each, and its sound twin."""

import ctypes
import itertools
import os
import signal
import subprocess
import sys

import pytest
import torch
from auditing import codes, faults, gaps, in_eager, made, raw, reduced


def in_blocks(is_masked):
    def kernel(x):
        size = x.numel() if is_masked else -(-x.numel() // 4) * 4
        return (2 * raw(x, size))[: x.numel()].view(x.shape).clone()

    return made(kernel)


def test_a_read_past_the_end_that_changes_no_result():
    text = faults(in_eager(in_blocks(False), only=["inner_sizes"]))
    assert "reads past the end of `x`\n  seen with: inner size 1 in place of 4" in text
    assert in_eager(in_blocks(True), only=["inner_sizes"]).ok
    given = in_eager(in_blocks(False), lambda: (torch.randn(5),))
    assert "unsupported=['stray_read']" in faults(given)
    assert in_eager(in_blocks(False), only=["inner_sizes"], unsupported="stray_read").ok


@pytest.mark.parametrize("beyond", [1, 99])
def test_a_write_past_the_end_of_its_own_result(beyond):
    def kernel(x):
        out = x.new_empty(x.shape)
        # Only where it is harmless: the other checks give it memory of the heap.
        raw(out, x.numel() + beyond * (not out.untyped_storage().resizable())).zero_()
        return out

    assert "writes past the end of a tensor that it has made" in faults(in_eager(made(kernel)))


def test_a_backward_pass_that_reads_past_the_incoming_gradient():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            raw(grad.contiguous(), grad.numel() + 1, grad.dtype).sum()
            return grad * 2

    assert "reads past the end of the incoming gradient" in faults(in_eager(Doubles))


def test_with_no_guard_pages_a_read_that_counts_still_shows(monkeypatch):
    monkeypatch.setattr("harness.checks.contracts.guard_pages.HAS_GUARD_PAGES", False)

    def summing(more):
        return made(lambda x: raw(x, len(x) + more).sum(), reduced)

    wrong, sound = (in_eager(summing(more), lambda: (torch.randn(5),)) for more in (1, 0))
    assert "reads outside the memory of `x`" in faults(wrong)
    assert sound.ok and "other bytes around the arguments" in sound.variants


def test_a_kernel_that_needs_alignment_may_refuse_but_not_die():
    def vectorised(checks):
        def kernel(x):
            if x.data_ptr() % 32:
                assert not checks
                os.kill(os.getpid(), signal.SIGSEGV)
            return x.clone()

        return in_eager(made(kernel), only=["unaligned", "offset"])

    assert "killed by SIGSEGV\n  seen with: unaligned `x`\n" in faults(vectorised(False))
    assert (sound := vectorised(True)).ok and "guard pages" in sound.variants, sound


@pytest.mark.parametrize("offset", [ctypes.c_int32, ctypes.c_uint32, ctypes.c_int64])
def test_an_offset_in_32_bits(offset):
    def kernel(x):
        for row in range(len(x)):
            raw(x, x.shape[1], start=offset(row * x.stride(0)).value).add_(1)

    own = made(kernel, None, "(Tensor(a!) x) -> ()")
    report = in_eager(own, lambda: (torch.randn(4, 4),), ["padded", "large_offsets"])
    assert report.ok == (offset is ctypes.c_int64) and "offsets past 2^31 in `x`" in report.variants
    assert report.ok or "Compute offsets in 64 bits" in faults(report)


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_function_that_writes_its_argument_passes_at_large_offsets(is_seen):
    def doubles(x, scratch):
        (scratch if is_seen else scratch.data).mul_(2)
        return x * scratch

    def inputs():
        return torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True) + 0

    report = in_eager(doubles, inputs, ["padded", "large_offsets"], unsupported="derivative")
    assert report.ok and "offsets past 2^31 in `scratch`" in report.variants, report


def racing(one_in, when=lambda x: True):
    def kernel(x):
        out = (2 * x).contiguous()
        if when(x) and int.from_bytes(os.urandom(4), "little") % one_in == 0:
            out.view(-1)[-1] = 0
        return out

    return made(kernel)


@pytest.fixture
def patient(monkeypatch):
    """However slow the machine is, all the calls are made."""
    monkeypatch.setattr("harness.auditing.races._SECONDS_FOR_A_CALL", 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_race(dtype, patient):
    inputs = lambda: (torch.rand(4, 48).add(1).to(dtype),)  # noqa: E731
    report = in_eager(racing(3), inputs, ["inner_sizes"], reference=lambda x: 2 * x)
    assert codes(report) == {"race"} and "unsupported=['race']" in faults(report)
    declared = in_eager(racing(3), inputs, unsupported="race")
    assert declared.ok and "no values were compared" in gaps(declared)


def test_a_race_at_some_sizes_is_told_as_one(patient):
    own = racing(2, lambda x: x.shape[-1] > 4)
    assert codes(in_eager(own, only=["inner_sizes", "long_rows"], reference=lambda x: 2 * x)) == {
        "race"
    }


def test_the_order_of_a_sum_is_no_race():
    def kernel(x):
        order = sorted(range(x.shape[-1]), key=lambda _: os.urandom(4))
        return x[..., order].sum(-1)

    report = in_eager(made(kernel, reduced), lambda: (torch.randn(2, 999),))
    assert report.ok and not gaps(report), report


def test_state_and_random_numbers_are_no_race():
    calls = itertools.count()
    counts = made(lambda x: x + next(calls))
    shuffles = made(
        lambda x: torch.tensor(sorted(range(12), key=lambda _: os.urandom(4))),
        lambda x: x.new_empty(12, dtype=torch.int64),
    )
    tagged = torch.library.custom_op(
        "races::noise",
        lambda x: x + os.urandom(1)[0],
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
        tags=[torch.Tag.nondeterministic_seeded],
    )
    tagged.register_fake(torch.empty_like)
    for each in (counts, shuffles, tagged):
        report = in_eager(each)
        assert report.ok and "no values were compared" in gaps(report), report


def test_state_that_the_reference_lacks():
    calls = itertools.count()
    report = in_eager(made(lambda x: x + next(calls)), reference=torch.clone)
    assert "keeps state from call to call, and its reference does not" in faults(report)


def test_a_long_sum_in_half_precision_excuses_no_race(patient):
    def kernel(x):
        return x.float().sum(-1) * (0.5 + os.urandom(1)[0] / 512)

    assert "race" in codes(in_eager(kernel, lambda: (torch.rand(1 << 16).bfloat16(),)))


def test_writes_to_one_slot_may_come_in_any_order(patient):
    def store(cache, x, slots, key=lambda _: os.urandom(4)):
        for row in sorted(range(len(x)), key=key):
            cache[slots[row]] = x[row]

    def inputs():
        return torch.randn(9, 2), torch.randn(4, 2), torch.tensor([3, 1, 7, 4])

    def in_order(*args):
        store(*args, key=None)

    own = made(store, None, "(Tensor(a!) cache, Tensor x, Tensor slots) -> ()")
    assert (report := in_eager(own, inputs, ["indices"], reference=in_order)).ok, report


def test_the_repeats_have_threads(tmp_path):
    """A fork has one, with which no race of OpenMP's could show."""
    log = tmp_path / "threads"

    def kernel(x):
        with log.open("a") as file:
            print(torch.get_num_threads(), file=file)
        return x + torch.ones(1 << 17).mean()

    assert in_eager(made(kernel)).ok and "4" in log.read_text().split()


FORKS_AFTERWARDS = """
import os, signal, torch
from harness import audit

torch.set_num_threads(2)
assert audit(torch.neg, lambda: (torch.randn(4, 48).tril(),), modes="eager").ok
if not os.fork():
    signal.alarm(20)
    torch.ones(1 << 20).exp()
    os._exit(0)
assert os.wait()[1] == 0 and torch.get_num_threads() == 2
"""


def test_the_user_can_still_fork_afterwards():
    assert subprocess.run([sys.executable, "-c", FORKS_AFTERWARDS]).returncode == 0

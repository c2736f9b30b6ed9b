"""Randomness and uninitialised memory neither fail a sound case nor hide a fault."""

import itertools
import random

import numpy
import torch
from planting import (
    ONE,
    bump,
    bumped,
    check,
    check_planted,
    copy_into,
    only_failure,
    vector,
    whole_storage,
)

from harness import op


@op("(Tensor(a!) x) -> ()")
def add_noise(x):
    x.add_(torch.randn_like(x) + random.random() + numpy.random.rand())


@op("(Tensor x) -> Tensor", fake=lambda x: x.new_empty(2 * len(x)))
def pad(x):
    padded = x.new_empty(2 * len(x))
    padded[: len(x)] = x
    return padded


TICKS = itertools.count()


@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def tick(x):
    return torch.empty_like(x).fill_(next(TICKS))


def half_written(x):
    out = torch.empty(8)
    copy_into(out[:4], x)
    return out


def test_random_ops_under_both_backends():
    def noisy(x):
        add_noise(x)
        return torch.rand(4), torch.nn.functional.dropout(x, 0.5)

    assert check(noisy, vector, modes=ONE).ok


def test_a_fault_in_a_random_output_is_seen():
    report = check_planted(lambda x: torch.rand_like(x), lambda args, outs: outs[0].uniform_())
    assert only_failure(report, "output")


def test_inputs_from_a_generator_that_no_seed_reaches():
    def inputs():
        return (torch.from_numpy(numpy.random.default_rng().random(4)),)

    assert check(bumped, inputs, backend="eager", modes=ONE).ok


def test_inputs_that_the_factory_reuses_are_restored():
    shared = torch.zeros(4)
    assert check(bumped, lambda: (shared,), backend="eager", modes="static-v2").ok
    assert not shared.any()


def test_a_factory_may_call_custom_ops():
    assert check(bumped, lambda: pad(torch.ones(2)), backend="eager", modes="static-v2").ok


def test_inputs_whose_shape_changes_from_run_to_run():
    sizes = itertools.count(2)
    report = check(bumped, lambda: torch.ones(next(sizes)), backend="eager", modes=ONE)
    assert "inputs are not repeatable" in only_failure(report, "crash")
    assert report.failures[0].mode == "eager"


def test_a_stray_add_into_empty_padding_is_seen():
    report = check_planted(
        lambda out: out.fill_(1).sum(),
        lambda args, outs: whole_storage(args[0])[7].add_(1),
        inputs=lambda: torch.empty(8)[:4],
    )
    assert "outside its view" in only_failure(report, "mutation")


def test_unwritten_part_of_an_empty_buffer_is_not_compared():
    report = check_planted(half_written, lambda args, outs: outs[0][4:].fill_(123))
    assert report.ok
    assert "uninitialised" in " ".join(*report.notes.values())


def test_written_part_of_an_empty_buffer_is_compared():
    report = check_planted(half_written, lambda args, outs: outs[0][3:].fill_(123))
    assert "1 of 8 elements" in only_failure(report, "output")


def test_empty_inside_a_kernel_and_values_computed_from_it():
    def function(x):
        padded = pad(x)
        return padded.relu(), padded * 0, padded < 0

    def scribble(start):
        return lambda args, outs: torch._foreach_copy_(
            [out[start:] for out in outs], [torch.ones(8 - start)] * 3
        ) and None  # fmt: skip

    for mode in (ONE, "dynamic-v1-inference"):
        assert check_planted(function, scribble(4), modes=mode).ok
        assert not check_planted(function, scribble(3), modes=mode).ok


def test_empty_buffers_under_inductor():
    assert check(lambda x: (half_written(x), pad(x)), vector, modes="inductor-static-v2").ok


def test_state_hidden_in_a_kernel_is_not_excused_as_uninitialised():
    report = check(lambda x: (bump(x), tick(x)), vector, backend="eager", modes=ONE)
    assert "Eager itself gives other values" in only_failure(report, "output")


def test_garbage_that_only_nan_would_spread_excuses_no_finite_value():
    def weighted(x):
        return (half_written(x) * torch.tensor([1.0] * 4 + [0.0] * 4)).sum()

    assert check_planted(weighted, lambda args, outs: outs[0].fill_(torch.nan)).ok
    assert not check_planted(weighted, lambda args, outs: outs[0].fill_(777)).ok


def test_an_object_that_the_factory_reuses_is_restored():
    class Cache:
        length = 0

    cache = Cache()

    def append(cache, x):
        cache.length += 4
        bump(x)

    assert check(append, lambda: (cache, torch.ones(4)), backend="eager", modes=ONE).ok
    assert cache.length == 0

"""Each thing that is compared, with a fault planted in it."""

import argparse
import dataclasses
import math

import numpy
import planting
import pytest
import torch
from planting import (
    ONE,
    bump,
    bumped,
    check,
    check_planted,
    copy_into,
    loses_writes,
    only_failure,
    planted,
    vector,
    whole_storage,
)


def doubled(x):
    return x * 2


def test_a_sound_backend_passes():
    report = check_planted(lambda x: (bump(x), x * 2, x[1:]), lambda args, outs: None)
    assert report.ok and report and report.failures == []


def test_wrong_output_names_the_element_and_both_values():
    report = check_planted(doubled, lambda args, outs: outs[0][2].add_(1))
    message = only_failure(report, "output")
    assert "`output` differs in 1 of 4 elements" in message
    assert "output[2]: eager 6.0, compiled 7.0" in message
    assert report.failures[0].mode == f"faulty-{ONE}"
    assert not report


@dataclasses.dataclass
class Result:
    hidden: list


class Slotted:
    __slots__ = ("hidden",)

    def __init__(self, hidden):
        self.hidden = hidden


@pytest.mark.parametrize("holder", [Result, Slotted])
def test_outputs_of_any_nesting(holder):
    def nested(x):
        return {"a": (None, holder(hidden=[3, x * 2]))}

    message = only_failure(check_planted(nested, lambda args, outs: outs[0].neg_()), "output")
    assert "`output['a'][1].hidden[1]` differs" in message


def test_outputs_that_are_not_tensors():
    def varies(x):
        compiled = torch.compiler.is_compiling()
        return x * 2, 1 + compiled, [0] * (1 + compiled), "ab"[compiled], 0.5 + compiled

    message = only_failure(check(varies, vector, backend="eager", modes=ONE), "output")
    assert message.splitlines() == [
        "`output[1]` is 1 in eager, 2 compiled",
        "`output[2]` is a sequence of 1 in eager, a sequence of 2 compiled",
        "`output[3]` is 'a' in eager, 'b' compiled",
        "`output[4]` is 0.5 in eager, 1.5 compiled",
    ]


def test_numpy_output():
    report = check_planted(lambda x: (x * 2).numpy(), lambda args, outs: outs[0].neg_())
    assert "eager 2.0, compiled -2.0" in only_failure(report, "output")


def test_lost_write():
    report = check(bumped, vector, backend=loses_writes, modes=ONE)
    message = only_failure(report, "mutation")
    assert "argument `x` differs in 4 of 4 elements; the compiled code does not write" in message
    assert "x[0]: eager 2.0, compiled 1.0, before the call 1.0" in message


def test_lost_write_that_is_smaller_than_the_tolerance():
    report = check(lambda x: x.mul_(1 + 2e-7).sum(), vector, backend=loses_writes, modes=ONE)
    assert "does not write" in only_failure(report, "mutation")


def test_small_write_to_an_argument_that_eager_only_reads():
    report = check_planted(doubled, lambda args, outs: args[0].add_(1e-6), tolerance=0.1)
    assert "eager does not write to it" in only_failure(report, "mutation")


def test_argument_inside_containers_and_by_keyword():
    report = check_planted(
        lambda *, pool: bump(pool["k"][1]),
        lambda args, outs: args[0].neg_(),
        inputs=lambda: {"pool": {"k": [torch.ones(2), torch.ones(2)]}},
    )
    assert "argument `pool['k'][1]`" in only_failure(report, "mutation")


def test_an_argument_named_output_is_not_taken_for_the_result():
    def function(output):
        bump(output)
        return output * 2

    report = check_planted(function, lambda args, outs: args[0].neg_())
    assert "argument `output" in only_failure(report, "mutation")


@pytest.mark.parametrize("position", [0, 3, 9], ids=["before", "in a gap", "after"])
def test_write_outside_the_view_is_compared_exactly(position):
    report = check_planted(
        bumped,
        lambda args, outs: whole_storage(args[0])[position].add_(1e-5),
        inputs=lambda: (torch.arange(10.0)[2:8:2],),
        tolerance=1,
    )
    message = only_failure(report, "mutation")
    assert "differs outside its view, in 1 element" in message
    assert f"storage[{position}]: eager {position}.0" in message


def test_another_arguments_view_is_not_outside():
    def halves():
        pool = torch.arange(1.0, 9.0)
        return pool[:4], pool[4:]

    def both(a, b):
        bump(a)
        bump(b)

    assert check_planted(both, lambda args, outs: args[1].mul_(1 + 2e-7), inputs=halves).ok


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Module()
        self.inner.register_buffer("cache", torch.randn(5), persistent=False)
        self.weight = torch.nn.Parameter(torch.randn(4), requires_grad=False)
        self.steps = 0

    def forward(self, x):
        bump(self.inner.cache)
        self.steps += 1
        return x * self.weight


@pytest.mark.parametrize("make", [lambda: Stateful, Stateful, lambda: Stateful().forward])
def test_buffers_of_a_class_an_instance_and_a_method(make):
    assert check(make(), vector, backend="eager", modes=ONE).ok
    report = check(make(), vector, backend=loses_writes, modes=ONE)
    assert "`self.inner.cache` differs" in only_failure(report, "mutation")


def test_parameters():
    def fault(args, outs):
        next(arg for arg in args if isinstance(arg, torch.nn.Parameter)).neg_()

    report = check_planted(Stateful, fault)
    assert "`self.weight` differs" in only_failure(report, "mutation")


def test_a_module_instance_is_left_as_it_was():
    module = Stateful()
    before = module.inner.cache.clone()
    assert check(module, vector, backend="eager", modes="static-v2").ok
    assert torch.equal(module.inner.cache, before) and module.steps == 0


CACHE = torch.zeros(3)


def touch_cache():
    bump(CACHE)


def test_global_that_a_helper_mutates():
    def function(x):
        touch_cache()
        return x * 2

    assert check(function, vector, backend="eager", modes=ONE).ok
    report = check(function, vector, backend=loses_writes, modes=ONE)
    assert "`CACHE` differs" in only_failure(report, "mutation")
    assert not CACHE.any()


def test_module_in_a_closure():
    module = Stateful()
    report = check(lambda x: module(x), vector, backend=loses_writes, modes=ONE)
    assert "`module.inner.cache` differs" in only_failure(report, "mutation")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda t: t.flatten(), "shape [2, 2] in eager, [4] compiled"),
        (lambda t: t.double(), "dtype torch.float32 in eager, torch.float64 compiled"),
        (lambda t: t.t().contiguous().t(), "strides [2, 1] in eager, [1, 2] compiled"),
    ],
)
def test_output_metadata(change, expected):
    report = check_planted(lambda x: x.view(2, 2) * 2, lambda args, outs: [change(outs[0])])
    assert expected in only_failure(report, "metadata")


def test_argument_metadata():
    report = check_planted(doubled, lambda args, outs: args[0].unsqueeze_(0))
    assert "argument `x` has shape [4] in eager, [1, 4]" in only_failure(report, "metadata")


def test_output_whose_storage_is_too_small():
    report = check_planted(doubled, lambda args, outs: outs[0].untyped_storage().resize_(4))
    assert "past the end of its storage" in only_failure(report, "metadata")


def test_stride_of_a_dimension_of_one_means_nothing():
    def restride(args, outs):
        return [outs[0].as_strided((1, 4), (77, 1))]

    assert check_planted(lambda x: x[None] * 2, restride).ok


@pytest.mark.parametrize(
    ("function", "fault", "expected"),
    [
        (lambda x: x.clone(), lambda a, o: [a[0]], "own in eager, but shares memory with `x`"),
        (lambda x: x[1:], lambda a, o: [o[0].clone()], "`x` (+4 bytes) in eager, but has memory"),
        (lambda x: (x * 2, x + x), lambda a, o: [o[0], o[0]], "shares memory with `output[0]`"),
        (lambda x: x[:2], lambda a, o: [a[0][2:]], "but shares memory with `x` (+8 bytes)"),
    ],
)
def test_aliasing(function, fault, expected):
    report = check_planted(function, fault, inputs=lambda: (torch.ones(4),))
    assert expected in only_failure(report, "aliasing")


def test_output_buffer_reused_by_the_next_call():
    buffer = torch.empty(4)
    report = check_planted(doubled, lambda args, outs: [buffer.copy_(outs[0])])
    assert "result of an earlier call" in only_failure(report, "aliasing")


SPECIAL = [1.0, math.nan, math.inf, -math.inf]


@pytest.mark.parametrize("eager", SPECIAL)
@pytest.mark.parametrize("compiled", SPECIAL)
def test_nan_and_infinities(eager, compiled):
    def fault(args, outs):
        outs[0][0] = compiled
        outs[0][1] *= 1 + 2e-7  # So that the bytes differ.

    inputs = lambda: (torch.tensor([eager, 3.0]),)  # noqa: E731
    report = check_planted(lambda x: x.clone(), fault, inputs, tolerance=1e6)
    assert report.ok == (str(eager) == str(compiled))


@pytest.mark.parametrize(
    ("dtype", "close", "far"),
    [
        (torch.float64, 1 + 1e-15, 1 + 1e-12),
        (torch.float32, 1 + 1e-6, 1 + 1e-4),
        (torch.complex64, 1 + 1e-6, 1 + 1e-4),
        (torch.float16, 1 + 2**-10, 1.01),
        (torch.bfloat16, 1 + 2**-7, 1.07),
        (torch.float8_e4m3fn, 1.125, 1.25),
        (torch.float8_e5m2, 1.25, 1.5),
        (torch.int64, 1, 2),
        (torch.bool, True, False),
    ],
)
def test_default_tolerance_by_dtype(dtype, close, far):
    def passes(value):
        wrong = torch.full((4,), value, dtype=torch.float64).to(dtype)
        return check_planted(
            lambda x: x.to(dtype, copy=True), lambda a, o: [wrong.clone()], lambda: torch.ones(4)
        ).ok

    assert passes(close) and not passes(far)


def test_half_precision_tolerance_follows_small_values():
    report = check_planted(
        lambda x: (x / 1000).bfloat16(), lambda args, outs: outs[0].zero_(), inputs=vector
    )
    assert "4 of 4 elements" in only_failure(report, "output")


def test_large_integers_are_exact_whatever_the_overall_tolerance():
    report = check_planted(
        lambda x: x.long() + 2**60, lambda args, outs: outs[0].add_(1), tolerance=0.5
    )
    assert f"compiled {2**60 + 2}" in only_failure(report, "output")


def test_packed_dtypes_are_compared_as_bytes():
    report = check_planted(
        lambda x: x.to(torch.uint8).view(torch.float4_e2m1fn_x2),
        lambda args, outs: outs[0].view(torch.uint8)[1].add_(1),
    )
    assert "1 of 4 elements" in only_failure(report, "output")


@pytest.mark.parametrize(
    ("tolerance", "failing"),
    [
        (None, ["output[0]", "output[1]", "x"]),
        (0.1, []),
        ((0, 0.1), []),
        ({"atol": 0.1}, []),
        ({0: 0.1}, ["output[1]", "x"]),
        ({"output": 0.1}, ["x"]),
        ({"x": {"rtol": 0.1}, "output[1]": 0.1}, ["output[0]"]),
        ({torch.float64: 0.1}, ["output[0]", "x"]),
        ({"atol": 0.1, 1: 0}, ["output[1]"]),
    ],
)
def test_tolerance_per_output(tolerance, failing):
    def nudge(args, outs):
        for tensor in (*args, *outs):
            tensor.add_(0.01)

    def function(x):
        bump(x)
        return x * 2, x.double()

    text = str(check_planted(function, nudge, tolerance=tolerance))
    assert [name for name in ("output[0]", "output[1]", "x") if f"`{name}`" in text] == failing


def test_tolerance_for_a_name_that_does_not_exist():
    report = check(doubled, vector, backend="eager", modes=ONE, tolerance={"ouput": 1})
    assert "tolerance= names 'ouput'" in only_failure(report, "crash")


def test_only_what_rounding_can_do_is_called_rounding():
    def told(factor):
        return str(check_planted(torch.sin, lambda args, outs: outs[0].mul_(factor), tolerance=0))

    assert "Rounding alone can do this" in told(1 + 2e-7)
    assert "Rounding alone" not in told(1.00005) and "times what rounding can do" in told(1.00005)


def test_storage_behind_a_numpy_argument():
    def function(x):
        copy_into(x, x * 2)

    def inputs():
        return (torch.from_numpy(numpy.arange(1.0, 5.0)),)

    assert check(function, inputs, backend="eager", modes=ONE).ok
    assert not check(function, inputs, backend=planted(lambda a, o: a[0].neg_()), modes=ONE).ok


def test_small_write_to_the_wrong_row():
    def moved(args, outs):
        args[0][0], args[0][1] = 1, args[0][0].clone()

    report = check_planted(lambda x: x[0].mul_(1 + 2e-7).sum(), moved, lambda: torch.ones(2, 3))
    assert "writes to other elements than eager" in only_failure(report, "mutation")


def test_argument_moved_to_another_storage():
    def rebinds(graph, examples):
        return lambda x: graph(x.set_(x.untyped_storage().clone(), 0, x.shape, x.stride()))

    report = check(bumped, vector, backend=rebinds, modes=ONE)
    assert "`x` is moved to other memory only when compiled" in only_failure(report, "mutation")


class Labelled(dict):
    pass


def attach(holder, name):
    setattr(holder, name, torch.ones(4))
    return (holder,)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: torch.ones(4), "scale"),
        (lambda: torch.ones(4, requires_grad=True), "grad"),
        (Labelled, "cache"),
        (argparse.Namespace, "cache"),
    ],
)
def test_tensors_attached_to_an_argument(make, name):
    report = check(
        lambda held: bump(getattr(held, name)),
        lambda: attach(make(), name),
        backend=loses_writes,
        modes=ONE,
    )
    assert f"`held.{name}` differs" in only_failure(report, "mutation")


class ThroughAMethod(torch.nn.Module):
    def store(self):
        bump(CACHE)

    def forward(self, x):
        self.store()
        return x[:3] + CACHE


class ThroughTheClass(torch.nn.Module):
    shared = torch.zeros(4)

    def forward(self, x):
        bump(self.shared)
        return x + self.shared


def through_a_default(x, cache=torch.zeros(4)):  # noqa: B008
    bump(cache)
    return x + cache


def through_another_module(x):
    bump(planting.SHARED)
    return x + planting.SHARED


@pytest.mark.parametrize(
    "target", [ThroughAMethod, ThroughTheClass, through_a_default, through_another_module]
)
def test_state_is_compared_and_restored_however_it_is_reached(target):
    assert check(target, vector, backend="eager", modes=ONE).ok
    assert only_failure(check(target, vector, backend=loses_writes, modes=ONE), "mutation")


def test_a_lazy_module_class():
    report = check(
        torch.nn.LazyLinear, vector, params={"out_features": [2]}, backend="eager", modes=ONE
    )
    assert report.ok

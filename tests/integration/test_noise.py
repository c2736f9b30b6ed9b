"""Differences are held against what rounding can do to that element of that program."""

import functools

import pytest
import torch
from planting import ONE, check, check_planted, loses_writes, only_failure

from harness import op
from harness._torch import precision
from harness.compare import nudging
from harness.compare.reruns import Reruns

F = torch.nn.functional


def in_float64(graph, examples):
    """A sound backend that rounds once, at the end, as fused code does."""

    def run(*args):
        floats = [arg for arg in args if arg.is_floating_point()]
        wide = [arg.double() if arg.is_floating_point() else arg for arg in args]
        results = graph(*wide)
        for arg, twin in zip(args, wide, strict=True):
            if not arg.requires_grad:
                arg.copy_(twin)
        return [each.to(floats[0].dtype) if each.is_floating_point() else each for each in results]

    return run


def then(change):
    def changing(graph, examples):
        run = in_float64(graph, examples)
        return lambda *args: [change(each) for each in run(*args)]

    return changing


def randn(*shapes, dtype=torch.float32, scale=1, grad=False):
    return lambda: [(torch.randn(each) * scale).to(dtype).requires_grad_(grad) for each in shapes]


PROGRAMS = {
    "sum": (lambda x: (x * 0.3).sum(-1), [(32, 512)]),
    "softmax": (lambda x: (x * 0.7).softmax(-1), [(8, 256)]),
    "mlp": (lambda x, a, b: F.gelu(x @ a / 8) @ b, [(8, 64), (64, 64), (64, 16)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 0.005), (torch.bfloat16, 0.03)]
)
def test_rounding_passes_and_a_small_scale_does_not(name, dtype, error):
    function, shapes = PROGRAMS[name]
    inputs, scaled = (
        randn(*shapes, dtype=dtype),
        then(lambda x: (x.double() * (1 + error)).to(dtype)),
    )
    assert check(function, inputs, backend=in_float64, modes=ONE).ok
    message = only_failure(check(function, inputs, backend=scaled, modes=ONE), "output")
    assert "times what rounding can do" in message


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_any_magnitude(scale):
    def passes(backend):
        return check(
            lambda x: (x * 0.3).sum(0), randn((64, 8), scale=scale), backend=backend, modes=ONE
        ).ok

    assert passes(in_float64) and not passes(then(torch.zeros_like))


def test_one_small_element_beside_large_ones():
    def function(x):
        return x.sin() * torch.tensor([1e6, 1e6, 1e6, 1e-9])

    report = check_planted(function, lambda args, outs: outs[0][3].mul_(1.001), randn((4,)))
    assert "1 of 4 elements" in only_failure(report, "output")


def test_each_gradient_is_judged_alone():
    def wrong_for_the_small_one(graph, examples):
        return lambda x, y: graph(x, y + (y - y.detach()) * 0.01)

    def function(x, y):
        return x.sin() * 1e6 + y.sin() * 1e-6

    report = check(
        function, randn((8,), (8,), grad=True), backend=wrong_for_the_small_one, modes=ONE
    )
    assert "`y.grad` differs" in only_failure(report, "gradient")


def test_a_bias_within_the_steps_of_each_element():
    def one_step_up(args, outs):
        outs[0].view(torch.int16).add_(2)

    inputs = lambda: (torch.rand(4096) * 0.2 + 1).bfloat16()  # noqa: E731
    report = check_planted(lambda x: x * 1.1, one_step_up, inputs)
    assert "as a whole" in only_failure(report, "output")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 0.7 + y).argmax(-1),
        lambda x, y: (x + y).sigmoid().topk(3).indices,
        lambda x, y: (x * y * 9.3).round().to(torch.int8),
        lambda x, y: x * y > 0.3,
    ],
    ids=["argmax", "topk", "quantise", "threshold"],
)
def test_integers_that_rounding_moves(function):
    inputs = randn((256, 64), (256, 64), dtype=torch.bfloat16)
    exact = check(function, inputs, backend=in_float64, modes=ONE, tolerance=0)
    assert "Rounding alone can do this" in only_failure(exact, "output")
    assert check(function, inputs, backend=in_float64, modes=ONE).ok
    assert not check(function, inputs, backend=then(lambda x: x.roll(1, 0)), modes=ONE).ok


def test_truncating_where_eager_rounds():
    report = check_planted(
        lambda x: (x * 20.3).round().to(torch.int8),
        lambda args, outs: [(args[0] * 20.3).to(torch.int8)],
        randn((4096,)),
    )
    only_failure(report, "output")


@pytest.mark.parametrize("levels", [[1.0, 2.0], [0.1, 0.7]], ids=["whole", "fractions"])
def test_a_wrong_choice_among_exact_ties(levels):
    def last(args, outs):
        return [63 - (args[0] * 1.3).flip(-1).argmax(-1)]

    inputs = lambda: torch.tensor(levels)[torch.randint(2, (8, 64))]  # noqa: E731
    only_failure(check_planted(lambda x: (x * 1.3).argmax(-1), last, inputs), "output")


def test_a_shape_that_rounding_decides():
    report = check(
        lambda x, y: (x * y > 0.3).nonzero(),
        randn((20000,), (20000,), dtype=torch.bfloat16),
        backend=in_float64,
        modes=ONE,
        dynamo_config={"capture_dynamic_output_shape_ops": True},
    )
    assert report.ok and "Rounding decides the shape" in str(report)


def test_the_precision_is_the_one_really_used():
    def function(x, w):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return (x @ w).float()

    def through_fp8(x, w):
        return x.to(torch.float8_e4m3fn).float() @ w

    exact, inputs = lambda args, outs: [args[0] @ args[1]], randn((16, 64), (64, 16))
    assert (
        check_planted(function, exact, inputs).ok and check_planted(through_fp8, exact, inputs).ok
    )
    rounded = lambda args, outs: [outs[0].bfloat16().float()]  # noqa: E731
    assert not check_planted(lambda x, w: x @ w, rounded, inputs).ok


def test_tf32_counts_only_where_it_is_used(monkeypatch):
    def tf32(args, outs):
        return [args[0].half().float() @ args[1].half().float()]

    inputs = randn((16, 64), (64, 16))
    assert not check_planted(lambda x, w: x @ w, tf32, inputs).ok
    monkeypatch.setattr(nudging, "product_step", lambda *_: 2.0**-10)
    assert check_planted(lambda x, w: x @ w, tf32, inputs).ok


def test_the_setting_for_tf32_is_read():
    gpu, earlier = torch.device("cuda"), torch.get_float32_matmul_precision()
    assert (
        precision.product_step(gpu, False)
        == precision.product_step(torch.device("cpu"), False)
        == 0
    )
    torch.set_float32_matmul_precision("high")
    try:
        assert precision.product_step(gpu, False) == 2.0**-10
    finally:
        torch.set_float32_matmul_precision(earlier)


@op("(Tensor(a!) out, Tensor x) -> ()")
def opaque_sum(out, x):
    out.numpy()[:] = x.numpy().sum(-1)


def test_a_kernel_that_cannot_be_looked_into():
    def function(x):
        out = x.new_zeros(len(x))
        opaque_sum(out, x)
        return out

    inputs = randn((64, 512))
    assert check_planted(function, lambda args, outs: [args[0].double().sum(-1).float()], inputs).ok
    assert not check_planted(function, lambda args, outs: outs[0].mul_(1.0001), inputs).ok


def test_a_cell_that_agrees_within_a_few_steps_is_not_rerun(monkeypatch):
    monkeypatch.setattr(Reruns, "_attempt", lambda *_: pytest.fail("rerun"))
    assert check(lambda x: x.exp() * 0.3, randn((999,)), backend=in_float64, modes=ONE).ok


def test_large_noise_is_listed():
    def function(x):
        return (x * 0.7 + 100) - 100

    report = check(function, randn((256,), dtype=torch.bfloat16), backend=in_float64, modes=ONE)
    (gap,) = report.unchecked
    assert report.ok and gap.code == "noise" and "float32" in gap.sentence
    assert not check(function, randn((256,)), backend=in_float64, modes=ONE).unchecked


def test_an_update_that_is_lost_in_the_noise_is_no_silent_pass():
    def wrong_sign(args, outs):
        args[0].add_(args[1] * 0.016)

    inputs = lambda: (torch.rand(256).add(1).bfloat16(), torch.rand(256).bfloat16())  # noqa: E731
    report = check_planted(lambda p, g: p.sub_(g * 0.008).sum() * 0, wrong_sign, inputs)
    assert not report.ok or "what the call adds to it" in str(report.unchecked)


def test_rounding_may_leave_an_element_unchanged_on_one_side():
    def there_and_back(x):
        x.mul_(3.0).div_(3.0)

    def step(x):
        x.mul_(1.003)

    inputs = randn((256,), dtype=torch.float16)
    assert check(there_and_back, inputs, backend=loses_writes, modes=ONE, tolerance=0.1).ok
    report = check(step, inputs, backend=loses_writes, modes=ONE, tolerance=0.1)
    assert "does not write to it" in only_failure(report, "mutation")


def test_noise_that_cannot_be_measured_is_listed():
    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def only_tenths(x):
        assert x.equal(torch.full_like(x, 0.1))
        return x * 1e-3

    inputs = lambda: torch.full((4,), 0.1)  # noqa: E731
    report = check_planted(lambda x: only_tenths(x), lambda args, outs: outs[0].mul_(1.001), inputs)
    assert report.ok and [each.code for each in report.unchecked] == ["tolerance"]
    assert not check_planted(
        lambda x: only_tenths(x), lambda args, outs: outs[0].add_(1), inputs
    ).ok


def test_a_flipped_zero_is_a_note():
    report = check_planted(lambda x: x * -0.0, lambda args, outs: outs[0].abs_())
    assert report.ok and "sign differs" in str(report.notes) and not report.unchecked


def test_a_zero_tensor_with_no_memory_does_not_stop_the_reruns():
    def fused(graph, examples):
        return lambda x: [each.bfloat16() for each in graph(x.float())]

    def function(x):
        return (x * 1.1 + 0.3) * 1.7 + x.sgn()

    def inputs():
        return torch.randn(256).bfloat16().requires_grad_()

    report = check(function, inputs, backend=fused, modes="static-v2-default")
    assert report.ok and not report.unchecked, report


@pytest.mark.parametrize(("factor", "is_sound"), [(1, True), (1 + 1e-5, False)])
def test_a_long_sum_may_add_one_row_after_the_other(factor, is_sound):
    def by_rows(graph, _):
        return lambda x: (functools.reduce(torch.add, x.unbind()) * factor,)

    report = check(lambda x: x.sum(0), lambda: torch.randn(4096, 256), backend=by_rows, modes=ONE)
    assert report.ok == is_sound, report

"""The audit of backward formulas: a planted fault for each check, and its sound twin."""

import itertools

import pytest
import torch
from auditing import ALL, ONE, audited, codes, faults, flat, gaps, in_eager, matrix

from harness import check

_numbers = itertools.count()


def trained(forward, backward, schema="(Tensor x) -> Tensor", saves=lambda inputs, out: inputs):
    """An op whose formula is `backward(*cotangents, *saved)`."""
    name = f"formulas::op{next(_numbers)}"
    made = torch.library.custom_op(name, forward, mutates_args=(), schema=schema)
    made.register_fake(lambda *args: FAKES[schema](*args))
    if backward:
        made.register_autograd(
            lambda ctx, *grads: backward(*grads, *ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*saves(inputs, output)),
        )
    return made


TWO_IN, TWO_OUT = "(Tensor x, Tensor w) -> Tensor", "(Tensor x) -> (Tensor, Tensor)"
FAKES = {
    "(Tensor x) -> Tensor": lambda x: x.new_empty(x.shape),
    TWO_IN: lambda x, w: x.new_empty(x.shape),
    TWO_OUT: lambda x: (x.new_empty(x.shape), x.new_empty(x.shape)),
}


def square(x):
    return (x * x).contiguous()


def needing_grad(dtype=torch.float32):
    return lambda: (torch.randn(3, 4).to(dtype).requires_grad_(),)


def only_in(dtype):
    def kernel(x):
        torch._check(x.dtype == dtype)
        return square(x)

    return kernel


def test_a_sound_formula_passes_every_check():
    report = audited(trained(square, lambda g, x: 2 * g * x), needing_grad())
    assert report.ok and not report.unchecked and not report.skipped, report
    assert set(report.variants) >= {
        *("the backward pass", "the numerical derivative", "other incoming gradients"),
        *("the ops of the backward pass", "the call and its backward pass"),
    }


@pytest.mark.parametrize("inputs", [needing_grad(), matrix], ids=["asked", "not asked"])
@pytest.mark.parametrize(
    ("formula", "text"),
    [
        (lambda g, x: g * x, "gives a wrong gradient for `x`"),
        (lambda g, x: None, "gives no gradient for `x`, on which `output` depends"),
        (lambda g, x: g * torch.nan, "gives a gradient of NaN for `x`"),
    ],
    ids=["half", "none", "nan"],
)
def test_a_formula_that_is_not_the_derivative(formula, text, inputs):
    found = faults(in_eager(trained(square, formula), inputs))
    assert text in found and "unsupported=['derivative']" in found


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(torch.float64, 1.005), (torch.float32, 1.02), (torch.float16, 1.3), (torch.bfloat16, 0.5)],
)
def test_a_kernel_of_one_dtype_is_judged_by_its_own_noise(dtype, factor):
    sound = in_eager(trained(only_in(dtype), lambda g, x: 2 * g * x), needing_grad(dtype))
    assert sound.ok and not gaps(sound), sound
    wrong = trained(only_in(dtype), lambda g, x: 2 * factor * g * x)
    assert codes(in_eager(wrong, needing_grad(dtype))) == {"derivative"}


def test_a_formula_that_is_not_linear_in_its_cotangent():
    wrong = trained(square, lambda g, x: 2 * x * torch.where(g == 0, 1, g))
    assert "where the incoming gradient is all zeros" in faults(in_eager(wrong, needing_grad()))


def test_a_tiny_gradient_is_judged_at_its_own_size():
    def tiny(x):
        return square(x) * 1e-9

    assert in_eager(trained(tiny, lambda g, x: 2e-9 * g * x), needing_grad()).ok
    assert not in_eager(trained(tiny, lambda g, x: 1e-9 * g * x), needing_grad()).ok


def test_a_kink_is_no_fault_and_a_missing_mask_is():
    def with_zeros():
        return (torch.randn(3, 4).round(decimals=0).requires_grad_(),)

    def relu(x):
        return x.relu().contiguous()

    assert in_eager(trained(relu, lambda g, x: g * (x >= 0)), with_zeros).ok
    assert codes(in_eager(trained(relu, lambda g, x: g.clone()), needing_grad())) == {"derivative"}


@pytest.mark.parametrize("scale", [lambda x: 0.25, lambda x: x.abs().amax(-1, keepdim=True) / 127])
def test_rounding_with_a_straight_through_formula_is_listed(scale):
    def quantise(x):
        return ((x / scale(x)).round() * scale(x)).contiguous()

    report = in_eager(trained(quantise, lambda g, x: g.clone()), needing_grad())
    assert report.ok and "the forward is flat" in gaps(report), report


@pytest.mark.parametrize("decimals", [2, 3, 4])
def test_fine_rounding_with_a_gradient_of_zero_is_no_fault(decimals):
    rounds = trained(lambda x: x.round(decimals=decimals).contiguous(), lambda g, x: g * 0)
    report = in_eager(rounds, needing_grad(), only=["dtypes", "inner_sizes"])
    assert report.ok, report


def test_a_formula_that_differs_on_purpose_can_be_declared():
    def inputs():
        return torch.randn(3, 4, requires_grad=True), torch.randn(3, 4, requires_grad=True)

    reverses = trained(lambda x, w: (x * w).contiguous(), lambda g, x, w: (-g * w, g * x), TWO_IN)
    assert in_eager(reverses, inputs, unsupported={"x": "derivative"}).ok
    assert "for `x`" in faults(in_eager(reverses, inputs, unsupported={"w": "derivative"}))


def test_a_gradient_that_nobody_asked_for_may_be_missing_but_not_wrong():
    def scaled(of_w):
        return trained(lambda x, w: (x * w).contiguous(), lambda g, x, w: (g * w, of_w(g)), TWO_IN)

    def inputs():
        return torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)

    report = in_eager(scaled(lambda g: None), inputs)
    assert report.ok and "for `w` was not checked: its formula gives none" in gaps(report)
    assert "wrong gradient for `w`" in faults(in_eager(scaled(lambda g: g * 3), inputs))


def test_a_formula_must_exist_if_an_argument_requires_grad():
    without = trained(square, None)
    assert "has no backward formula" in faults(in_eager(without, needing_grad()))
    assert in_eager(without, matrix).ok
    assert in_eager(without, needing_grad(), unsupported="backward").ok


def overwrites_cotangent(g, x):
    return g.mul_(2 * x) if g.is_contiguous() else g * 2 * x


def overwrites_input(g, x):
    return x.data.mul_(2) * g


def assumes_dense(g, x):
    return 2 * x * flat(g).view(g.shape) if g.dtype == torch.float32 else 2 * x * g


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        (overwrites_cotangent, "overwrites the incoming gradient of `output`"),
        (overwrites_input, "overwrites its `x`"),
        (assumes_dense, "silently gives other gradients if the incoming gradient is not contig"),
        (lambda g, x: 2 * x * g.view(-1).view(g.shape), "raises if the incoming gradient is not"),
        (lambda g, x: (2 * g * x).double(), "a gradient of dtype torch.float64"),
        (lambda g, x: (2 * g * x)[None], "a gradient of shape [1, 3, 4]"),
        (lambda g, x: (2 * g * x).t(), "has a backward pass that raises"),
    ],
)
def test_what_a_formula_returns_and_writes(formula, text):
    assert text in faults(in_eager(trained(square, formula), needing_grad()))


def test_every_overwritten_argument_is_named():
    def formula(g, x, w):
        gradients = g * w, g * x
        x.data.zero_(), w.data.zero_()
        return gradients

    wrong = trained(lambda x, w: (x * w).contiguous(), formula, TWO_IN)
    assert "overwrites its `x` and its `w`\n" in faults(
        in_eager(wrong, lambda: matrix() + matrix())
    )


def test_a_gradient_may_be_summed_only_in_part():
    def inputs():
        return torch.randn(3, 4, requires_grad=True), torch.tensor(2.0, requires_grad=True)

    def formula(g, x, w):
        return g * w, (g * x).sum(-1, keepdim=True)

    assert in_eager(trained(lambda x, w: (x * w).contiguous(), formula, TWO_IN), inputs).ok


def test_those_can_be_declared():
    for formula, word in [
        (overwrites_cotangent, "shared_cotangent"),
        (assumes_dense, "cotangent_layouts"),
    ]:
        assert in_eager(trained(square, formula), needing_grad(), unsupported=[word]).ok


def test_a_gradient_may_be_broadcast_as_its_argument_was():
    scaled = trained(lambda x, w: (x * w).contiguous(), lambda g, x, w: (g * w, g * x), TWO_IN)
    assert in_eager(scaled, lambda: (torch.randn(3, 4), torch.randn(4, requires_grad=True))).ok


def test_a_formula_that_assumes_the_saved_input_is_contiguous():
    wrong = trained(square, lambda g, x: 2 * g * x.as_strided(x.shape, (x.shape[-1], 1)))
    found = faults(in_eager(wrong, needing_grad(), only=["transposed"]))
    assert "silently gives other gradients when `x`" in found


def test_a_formula_that_loses_a_tail():
    def blocks(g, x):
        kept = torch.arange(x.shape[-1]) < x.shape[-1] // 4 * 4
        return 2 * g * x * kept

    report = in_eager(trained(square, blocks), needing_grad(), only=["inner_sizes"])
    assert "wrong gradient for `x`\n  seen with: inner size" in faults(report)


def test_a_result_whose_cotangent_is_ignored():
    def both(x):
        return square(x), x.exp().contiguous()

    assert in_eager(trained(both, lambda g, h, x: 2 * g * x + h * x.exp(), TWO_OUT), matrix).ok
    found = faults(in_eager(trained(both, lambda g, h, x: 2 * g * x, TWO_OUT), matrix))
    assert "with a random cotangent for `output[1]`" in found


def pair(takes_none, reads_needs=lambda ctx: True):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.set_materialize_grads(False)
            return x * 2 + y, x * 3

        @staticmethod
        def backward(ctx, g, h):
            if takes_none:
                g, h = (torch.zeros_like(h if g is None else g) if x is None else x for x in (g, h))
            return 2 * g + 3 * h, g * reads_needs(ctx)

    return Pair


def test_missing_cotangents_and_fewer_gradients():
    def inputs():
        return torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)

    assert in_eager(pair(True), inputs).ok
    assert "raises if only `output[0]` is used" in faults(in_eager(pair(False), inputs))
    mixed_up = pair(True, lambda ctx: ctx.needs_input_grad[0])
    assert "other gradients if only `y` requires grad" in faults(in_eager(mixed_up, inputs))


def test_the_ops_of_a_formula_get_their_contracts():
    inner = trained(lambda x, w: (2 * x * w).contiguous(), None, TWO_IN)
    assert in_eager(trained(square, inner), needing_grad()).ok
    inner.register_fake(lambda x, w: x.new_empty(x.shape, dtype=torch.float16))
    assert "but its fake kernel says" in faults(in_eager(trained(square, inner), needing_grad()))


def test_a_formula_that_cannot_be_traced():
    wrong = trained(square, lambda g, x: torch.from_numpy(2 * g.numpy() * x.detach().numpy()))
    report = audited(wrong, needing_grad(), only=[])
    assert "its backward formula does not survive tracing" in faults(report)
    assert report.failures[0].blame.stage == "op"


def test_a_case_lists_a_wrong_formula_and_passes():
    def listed(formula, **options):
        made = trained(square, formula)
        report = check(lambda x: made(x), needing_grad(), modes=ONE, **options)
        assert report.ok, report
        return gaps(report)

    assert "gives a wrong gradient for `x`" in listed(lambda g, x: g * x)
    assert not listed(lambda g, x: g * x, unsupported="derivative")
    assert not listed(lambda g, x: 2 * g * x)


def test_a_result_in_fp8():
    class Rounds(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.to(torch.float8_e4m3fn)

        @staticmethod
        def backward(ctx, grad):
            return grad.float()

    assert (report := in_eager(Rounds, needing_grad(), ALL)).ok, report

"""An audit's made-up values and dtypes: a planted fault for each, and its sound twin."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from auditing import ALL, codes, faults, in_eager, made, matrix, raw, reduced

WITH_INDEX, WITH_WEIGHT = "(Tensor x, Tensor index) -> Tensor", "(Tensor x, Tensor w) -> Tensor"


def rows(dtype=torch.float32):
    return lambda: (torch.randn(4, 48).to(dtype),)


def softmax(x, subtracts):
    powers = (x - subtracts(x)).exp()
    return powers / powers.sum(-1, keepdim=True)


def largest(x):
    return x.amax(-1, keepdim=True)


@pytest.mark.parametrize(
    ("subtracts", "variant"),
    [(lambda x: 0, "large values"), (lambda x: largest(x).clamp(min=0), "values far below zero")],
    ids=["no maximum", "a maximum that starts at zero"],
)
def test_nan_where_a_wider_dtype_gives_a_number(subtracts, variant):
    wrong = made(lambda x: softmax(x, subtracts if x.dtype != torch.float64 else largest))
    text = faults(in_eager(wrong, rows(), ["extremes"]))
    assert "gives NaN in `output` for finite arguments, and a number in float64" in text
    assert variant in text and "unsupported=['extremes']" in text
    assert in_eager(wrong, rows(), ["extremes"], unsupported="extremes").ok
    assert in_eager(made(lambda x: softmax(x, largest)), rows(), ["extremes"]).ok


def test_nan_outside_the_domain_is_only_noted():
    report = in_eager(
        made(torch.log),
        lambda: (torch.rand(3, 4) + 1,),
        ALL,
        unchecked="fail",
        unsupported="noncontiguous",
    )
    assert report.ok and "gives NaN in `output` with: values far below zero" in str(report), report


def online_softmax(x, is_safe):
    top, total = x.new_full((len(x), 1), -math.inf), 0
    for block in x.split(16, -1):
        new = top.maximum(largest(block))
        base = new.nan_to_num(math.nan, math.inf, 0) if is_safe else new
        total = total * (top - base).exp() + (block - base).exp().sum(-1, keepdim=True)
        top = new
    return (x - top).exp() / total


def normalised(x, is_sound):
    centred = x - x.mean(-1, keepdim=True)
    of_squares = (x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2
    variance = (centred * centred).mean(-1, keepdim=True) if is_sound else of_squares
    return centred * (variance.clamp(min=0) + 1e-5).rsqrt()


@pytest.mark.parametrize(
    ("word", "kernel", "reference", "text"),
    [
        ("nonfinite", online_softmax, lambda x: x.softmax(-1), "a row that begins with -inf"),
        ("nonfinite", lambda x, ok: x.where(~(x <= 0) if ok else x > 0, 0), F.relu, "loses NaN"),
        ("extremes", normalised, lambda x: F.layer_norm(x, [48]), "values far above zero"),
        (
            "extremes",
            lambda x, ok: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-12 * ok),
            lambda x: F.normalize(x, dim=-1),
            "zeros in `x`",
        ),
        (
            "extremes",
            lambda x, ok: x * (x.square().mean(-1, keepdim=True) + 1e-7 * ok).rsqrt(),
            lambda x: F.rms_norm(x, [48], eps=1e-7),
            "tiny values",
        ),
    ],
    ids=["masked block", "lost NaN", "variance", "zero row", "lost epsilon"],
)
def test_values_at_which_only_a_reference_shows_it(word, kernel, reference, text):
    wrong, sound = (made(lambda x, ok=ok: kernel(x, ok)) for ok in (False, True))
    assert text in faults(in_eager(wrong, rows(), [word], reference=reference))
    assert (report := in_eager(sound, rows(), [word], reference=reference)).ok, report


def test_a_mask_that_hides_a_row():
    def naive(x, mask):
        return x.masked_fill(~mask, -math.inf).softmax(-1)

    def safe(x, mask):
        return naive(x, mask).masked_fill(~mask, 0)

    def report(kernel, reference):
        own = made(kernel, schema="(Tensor x, Tensor mask) -> Tensor")
        inputs = lambda: (torch.randn(4, 4), torch.ones(4, 4).tril().bool())  # noqa: E731
        return in_eager(own, inputs, ["masks"], reference=reference)

    assert "a row of False in `mask`" in faults(report(naive, safe))
    assert report(safe, safe).ok and report(safe, naive).ok
    assert "note: " in str(unaided := report(naive, None)) and unaided.ok


def indexed():
    return torch.randn(9, 4), torch.tensor([3, 1, 7, 2])


def taken(x, index):
    return x.new_empty(*index.shape, *x.shape[1:])


def with_formula(own, formula):
    def save(ctx, inputs, output):
        ctx.inputs = inputs

    torch.library.register_autograd(
        own, lambda ctx, g: (formula(g, *ctx.inputs), None), setup_context=save
    )
    return own


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_backward_pass_that_loses_a_repeated_index(accumulates):
    gather = made(lambda x, index: x.index_select(0, index), taken, WITH_INDEX)
    with_formula(
        gather, lambda g, x, index: torch.zeros_like(x).index_put((index,), g, accumulates)
    )
    report = in_eager(gather, indexed, ["indices"])
    assert report.ok == accumulates, report
    assert accumulates or "wrong gradient for `x`\n  seen with: " in faults(report)


def test_a_scatter_may_overwrite_at_a_repeated_index():
    def scatter(x, index):
        return x.new_zeros(9, 4).index_copy(0, index, x)

    def backwards(x, index):
        return scatter(x.flip(0), index.flip(0))

    inputs = lambda: (torch.randn(4, 4), indexed()[1])  # noqa: E731
    assert (report := in_eager(backwards, inputs, ["indices", "sizes"], reference=scatter)).ok, (
        report
    )


def test_other_indices_need_not_fit_a_size_that_the_caller_has_passed():
    def kernel(x, index, lengths, total):
        return raw(x, total + len(x) * int(total != lengths[index].sum())).clone()[:total].clone()

    schema = "(Tensor x, Tensor index, Tensor lengths, int total) -> Tensor"
    own = made(kernel, lambda x, index, lengths, total: x.new_empty(total), schema)
    inputs = lambda: (torch.randn(6), torch.tensor([2, 0]), torch.tensor([1, 2, 3]), 4)  # noqa: E731
    report = in_eager(own, inputs, ["indices"])
    assert report.ok and "a repeated index in `index`" in report.crashed, report


def test_a_padding_index_may_not_overwrite_other_memory():
    def store(skips):
        def kernel(cache, index):
            for each in index.tolist():
                if each >= 0 or not skips:
                    raw(cache, 4, start=4 * each).fill_(1)

        return made(kernel, None, "(Tensor(a!) cache, Tensor index) -> ()")

    text = faults(in_eager(store(False), indexed, ["indices"]))
    assert "writes outside the view of `cache`\n  seen with: the padding index -1" in text
    assert in_eager(store(True), indexed, ["indices"]).ok


def test_a_read_at_a_padding_index_counts_if_the_reference_gives_it_a_meaning():
    def kernel(x, index):
        return torch.stack([raw(x, 4, start=4 * each) for each in index.tolist()])

    def skips(x, index):
        return x[index] * (index >= 0)[:, None]

    gather = made(kernel, taken, WITH_INDEX)
    text = faults(in_eager(gather, indexed, ["indices"], reference=skips))
    assert "reads before the start of `x`" in text
    for reference in (None, lambda x, index: x[index]):  # That counts from the end.
        report = in_eager(gather, indexed, ["indices"], reference=reference)
        assert report.ok and list(report.crashed) == ["the padding index -1 in `index`"], report
        assert not report.crashed.keys() & report.skipped.keys() and "1 crashed" in str(report)


@pytest.mark.parametrize("is_sound", [False, True])
def test_a_backward_pass_that_forgets_a_scale_of_one(is_sound):
    own = made(lambda x, by: (x * by).tanh(), schema="(Tensor x, float by) -> Tensor")
    with_formula(own, lambda g, x, by: g * (1 - (x * by).tanh() ** 2) * (by if is_sound else 1))
    report = in_eager(own, lambda: (*matrix(), 1.0), ["scalars"])
    assert report.ok == is_sound and "0.5 for `by`" in report.variants, report


def test_an_integer_that_the_reference_ignores_is_no_fault():
    own = made(
        lambda x, n: raw(x, n).sum().clone(),
        lambda x, n: x.new_empty(()),
        "(Tensor x, int n) -> Tensor",
    )
    report = in_eager(own, lambda: (*matrix(), 12), ["scalars"], reference=lambda x, n: x.sum())
    assert report.ok and "13 for `n`" in report.crashed, report


def test_a_float_that_the_reference_ignores_is_no_fault():
    own = made(
        lambda x, cap: x.clamp(max=cap or math.inf), schema="(Tensor x, float cap) -> Tensor"
    )
    assert in_eager(own, lambda: (*matrix(), 0.0), ["scalars"], reference=lambda x, cap: x + 0).ok


@pytest.mark.parametrize("code", [0, 99])
def test_what_a_quantiser_makes_of_a_row_of_zeros(code):
    def quantise(x, code=code):
        scale = largest(x.abs())
        return (x / scale * 127).round().where(scale > 0, code).to(torch.int8)

    report = in_eager(quantise, rows(), ["extremes"], reference=lambda x: quantise(x, 0))
    assert report.ok == (not code), report


def test_a_weight_of_ones_hides_nothing():
    ignores = made(lambda x, w: x.clone(), schema=WITH_WEIGHT)
    report = in_eager(ignores, lambda: (*matrix(), torch.ones(4)), ["scalars"], reference=torch.mul)
    assert "varied values in `w`" in faults(report)


def test_a_value_that_keeps_the_kernel_busy_is_skipped(monkeypatch):
    def kernel(x):
        while x.abs().min() > 1000:
            pass
        return x.clone()

    monkeypatch.setattr("harness.auditing.eager_audit._LEAST_SECONDS", 0.5)
    monkeypatch.setattr("harness.auditing.eager_audit._PATIENCE", 0)
    report = in_eager(made(kernel), only=["extremes"])
    assert report.ok and report.crashed["values far above zero in `x`"] == "it does not finish"


@pytest.mark.parametrize(
    ("given", "text"),
    [(torch.int64, "reads past the end of `index`"), (torch.int32, "reads the bytes of `index`")],
)
def test_indices_of_another_dtype(given, text):
    def gather(converts):
        def kernel(x, index):
            index = index.to(given) if converts else index
            return x[raw(index, len(index), given).clone() % len(x)]

        return made(kernel, taken, WITH_INDEX)

    def inputs():
        return indexed()[0], indexed()[1].to(given)

    assert text in faults(in_eager(gather(False), inputs, ["mixed_dtypes"]))
    assert in_eager(gather(True), inputs, ["mixed_dtypes"]).ok


def test_a_sound_op_never_gets_the_bytes_of_another_dtype():
    def kernel(offsets):
        return offsets.clone() if (offsets.diff() >= 0).all() else os.abort()

    inputs = lambda: (torch.tensor([0, 3, 5], dtype=torch.int32),)  # noqa: E731
    assert (report := in_eager(made(kernel), inputs, ["mixed_dtypes"])).ok, report


def test_a_float32_weight_with_bfloat16_input():
    def inputs():
        return matrix()[0].bfloat16(), torch.randn(4).bfloat16()

    def report(kernel):
        own = made(kernel, schema=WITH_WEIGHT)
        return in_eager(own, inputs, ["mixed_dtypes"], reference=torch.mul)

    assert codes(report(lambda x, w: x * raw(w, 4, x.dtype))) == {"misread"}
    assert "but its fake kernel says torch.bfloat16" in faults(report(torch.mul))
    assert report(lambda x, w: (x * w).to(x.dtype)).ok


def test_a_kernels_own_noise_does_not_excuse_it():
    def summing(dtype):
        def kernel(x):
            total = x.new_zeros(len(x), dtype=dtype)
            for column in x.unbind(-1):
                total += column
            return total.to(x.dtype)

        own, inputs = made(kernel, reduced), lambda: (torch.rand(2, 600).bfloat16(),)
        return in_eager(own, inputs, reference=lambda x: x.float().sum(-1).to(x.dtype))

    assert codes(summing(torch.bfloat16)) == {"reference"} and summing(torch.float32).ok


@pytest.mark.parametrize("block", [4096, 65536, None])
def test_a_row_that_is_longer_than_the_largest_block(block, monkeypatch):
    monkeypatch.setattr("harness.auditing.variant_audit._QUICK", 10)
    own = made(lambda x: x.cumsum(-1) * (torch.arange(x.shape[-1]) < (block or math.inf)))
    report = in_eager(own, rows(), ["long_rows"], reference=lambda x: x.cumsum(-1))
    assert report.ok == (block is None) and "rows of 4128 for `x`" in report.variants, report


def in_float32(function):
    return lambda *args: function(
        *(x.to(torch.promote_types(x.dtype, torch.float32)) for x in args)
    ).to(args[0].dtype)


SOUND = {
    "softmax": (lambda x: softmax(x, largest), lambda x: x.softmax(-1)),
    "layer norm": (lambda x: normalised(x, True), lambda x: F.layer_norm(x, x.shape[-1:])),
    "logsumexp": (
        lambda x: (
            (x - largest(x)).exp().sum(-1).log().where(x.amax(-1) > -math.inf, 0) + x.amax(-1)
        ),
        lambda x: x.logsumexp(-1),
    ),
    "gelu": (lambda x: x * (1 + (x / 2**0.5).erf()) / 2, F.gelu),
    "rms norm": (
        lambda x: x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt(),
        lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    ),
    "leaky": (lambda x: x.where(x >= 0, x / 100), F.leaky_relu),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SOUND)
def test_another_way_to_compute_it_passes_every_variant(name, dtype):
    kernel, reference = SOUND[name]
    kernel = in_float32(kernel) if name in ("layer norm", "logsumexp") else kernel
    report = in_eager(kernel, rows(dtype), ALL, reference=in_float32(reference))
    assert report.ok and len(report.variants) > 35, report

"""The calls that nobody thought of: sizes, dtypes, optional arguments, autocast and vmap."""

import pytest
import torch
from auditing import VARIANTS, codes, faults, gaps, in_eager, like, made, matrix


def images():
    return (torch.randn(2, 3, 4, 8),)


def test_a_sound_op_passes_them_all():
    schema = "(Tensor x, Tensor? bias=None, bool negates=False) -> Tensor"

    def kernel(x, bias, negates):
        return ((-x if negates else x).softmax(-1) + (0 if bias is None else bias)).contiguous()

    report = in_eager(made(kernel, schema=schema), images, only=VARIANTS)
    assert report.ok and list(report.skipped) == ["the compiled programs"], report
    assert set(report.variants) >= {
        *(f"inner size {size} in place of 8 for `x`" for size in (1, 7, 9, 129, 1025)),
        *("no rows for `x`", "channels_last `x`", "bfloat16 for `x`", "float64 for `x`"),
        *("a tensor of [8] for `bias`", "True for `negates`", "under autocast"),
    }


def keeps_channels_last(x):
    return x * 2 if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous() * 2


@pytest.mark.parametrize(
    ("word", "kernel", "fake"),
    [
        (
            "inner_sizes",
            lambda x: x[..., ::2].clone(memory_format=torch.contiguous_format),
            lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
        ),
        ("channels_last", keeps_channels_last, like),
        ("empty", lambda x: x.contiguous() * 2 if x.numel() else x.new_empty(0), like),
        ("dtypes", lambda x: x.contiguous().float() * 2, like),
        ("autocast", lambda x: x @ x.mT, lambda x: x.new_empty(*x.shape[:-1], x.shape[-2])),
    ],
)
def test_a_fake_kernel_that_is_wrong_elsewhere_until_that_is_declared(word, kernel, fake):
    wrong = made(kernel, fake)
    text = faults(in_eager(wrong, images, only=[word]))
    assert "but its fake kernel says" in text and f"unsupported=['{word}']" in text
    assert in_eager(wrong, images, only=[word], unsupported=[word]).ok


def test_an_autocast_rule_is_followed():
    gram = made(lambda x: x @ x.mT, lambda x: x.new_empty(*x.shape[:-1], x.shape[-2]))
    torch.library.register_autocast(gram, "cpu", torch.bfloat16)
    report = in_eager(gram, only=["autocast"])
    assert report.ok and "under autocast" in report.variants, report


@pytest.mark.parametrize("bias", [None, torch.ones(4)], ids=["given", "left out"])
def test_optional_arguments(bias):
    def kernel(x, other):
        is_as_tested = (other is None) == (bias is None)
        return x.contiguous().to(x.dtype if is_as_tested else torch.float64, copy=True)

    wrong = made(kernel, schema="(Tensor x, Tensor? other) -> Tensor")
    assert "for `other`" in faults(in_eager(wrong, lambda: (*matrix(), bias), only=["optional"]))


def in_blocks(size, is_masked):
    return size if is_masked else size // 4 * 4


def maps(is_masked, allocate):
    def kernel(x):
        out, end = allocate(x.shape), in_blocks(x.shape[-1], is_masked)
        out[..., :end] = x[..., :end] * 2
        return out

    return made(kernel)


def sums(is_masked):
    def kernel(x):
        return x[..., : in_blocks(x.shape[-1], is_masked)].sum(-1)

    return made(kernel, lambda x: x.new_empty(x.shape[:-1]))


def updates(is_masked):
    def kernel(x):
        x[..., : in_blocks(x.shape[-1], is_masked)] += 1

    return made(kernel, None, "(Tensor(a!) x) -> ()")


def test_an_unwritten_tail_fails():
    wrong = in_eager(maps(False, torch.empty), only=["inner_sizes"])
    assert "leaves a part of `output` unwritten" in faults(wrong)
    assert in_eager(maps(True, torch.empty), only=["inner_sizes"]).ok


@pytest.mark.parametrize(
    ("make", "reference", "text"),
    [
        (lambda x: maps(x, torch.zeros), lambda x: x * 2, "ignores the last element of `x`"),
        (sums, lambda x: x.sum(-1), "ignores the last element of `x`"),
        (updates, lambda x: (x.add_(1), None)[1], "does not change the last element of `x`"),
    ],
)
def test_a_tail_that_may_be_dropped_on_purpose_is_listed_or_held_against_a_reference(
    make, reference, text
):
    unaided, sound = (in_eager(make(each), only=["inner_sizes"]) for each in (False, True))
    assert unaided.ok and text in gaps(unaided) and sound.ok and not gaps(sound), unaided
    assert "the last block" in faults(
        in_eager(make(False), only=["inner_sizes"], reference=reference)
    )


def pool(x):
    return torch.nn.functional.avg_pool1d(x, 2)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.where(torch.rand(x.shape) < 0.5, x, 0),
        lambda x: (x / 4).cumprod(-1),
        lambda x: x[..., :4].clone(),
        lambda x: pool(x).sum(-1),
        pool,
    ],
    ids=["dropout", "underflow", "fixed slice", "sum of pools", "pooling"],
)
def test_a_last_element_that_need_not_count_is_no_fault(kernel):
    report = in_eager(made(kernel, kernel), only=["inner_sizes"])
    assert report.ok and "inner size 1025 in place of 4 for `x`" in report.variants, report


def test_a_vmap_rule_must_agree_with_a_loop():
    def with_rule(rule):
        summed = made(lambda x: x.cumsum(-1).contiguous())
        torch.library.register_vmap(summed, lambda info, dims, x: rule(summed, x, *dims))
        return summed

    def refuses(summed, x, dim):
        if dim:
            raise NotImplementedError("only in front")
        return summed(x), 0

    sound = in_eager(with_rule(lambda summed, x, dim: (summed(x.movedim(dim, 0)), 0)))
    assert sound.ok and "vmap" in sound.variants, sound
    wrong = with_rule(lambda summed, x, dim: (summed(x), dim))
    assert "does not agree with a loop\n  Under vmap with `x` batched at the end" in faults(
        in_eager(wrong)
    )
    assert in_eager(wrong, unsupported="vmap").ok
    assert codes(in_eager(with_rule(lambda summed, x, dim: (summed(x.view(7)), 0)))) == {"vmap"}
    assert "only in front" in gaps(in_eager(with_rule(refuses)))


def test_a_size_whose_result_would_fill_the_memory_is_skipped(monkeypatch):
    monkeypatch.setattr("harness.auditing.variant_audit._QUICK", 10)
    report = in_eager(lambda x: x[:, None] * x, lambda: (torch.randn(8),), ["long_rows"])
    reasons = [why for title, why in report.skipped.items() if title.startswith("rows of")]
    assert report.ok and reasons == ["its results would be very large"] * 2, report


def test_a_tensor_that_is_passed_for_a_number_is_that_number():
    own = made(lambda x, times: x * times, schema="(Tensor x, SymInt times) -> Tensor")
    assert (report := in_eager(own, lambda: (*matrix(), torch.tensor(3)))).ok, report

"""The calls that nobody thought of: sizes, dtypes, optional arguments, autocast and vmap."""

import itertools

import pytest
import torch
from auditing import VARIANTS, codes, faults, gaps, in_eager, matrix

from harness import op

_numbers = itertools.count()


def like(x, *others):
    return x.new_empty(x.shape)


def made(kernel, fake=like, schema="(Tensor x) -> Tensor"):
    return op(f"variant{next(_numbers)}{schema}", fake=fake)(kernel)


def images():
    return (torch.randn(2, 3, 4, 8),)


def test_a_sound_op_passes_them_all():
    schema = "(Tensor x, Tensor? bias=None, bool negates=False) -> Tensor"

    def kernel(x, bias, negates):
        return ((-x if negates else x).softmax(-1) + (0 if bias is None else bias)).contiguous()

    report = in_eager(made(kernel, schema=schema), images, only=VARIANTS)
    assert report.ok and not report.skipped, report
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


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda is_masked: maps(is_masked, torch.empty), "leaves a part of `output` unwritten"),
        (lambda is_masked: maps(is_masked, torch.zeros), "ignores the last element of `x`"),
        (sums, "ignores the last element of `x`"),
        (updates, "does not write the last element of `x`"),
    ],
)
def test_a_lost_tail(make, text):
    assert text in faults(in_eager(make(False), only=["inner_sizes"]))
    assert in_eager(make(True), only=["inner_sizes"]).ok


def test_pooling_drops_a_tail_by_design():
    pool = made(
        lambda x: torch.nn.functional.avg_pool1d(x, 2),
        lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2),
    )
    assert in_eager(pool, only=["inner_sizes"]).ok


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.where(torch.rand(x.shape) < 0.5, x, 0),
        lambda x: (x / 4).cumprod(-1),
        lambda x: (x * 0.5 ** torch.arange(x.shape[-1])).sum(-1),
        lambda x: x[..., :4].clone(),
    ],
    ids=["dropout", "underflow", "decay", "fixed slice"],
)
def test_a_last_element_that_hardly_counts_is_no_lost_tail(kernel):
    report = in_eager(made(kernel, kernel), only=["inner_sizes", "sizes"])
    assert report.ok and "inner size 1025 in place of 4 for `x`" in report.variants, report


def test_a_kernel_that_refuses_nan_still_loses_its_tail():
    def kernel(x):
        assert x.isfinite().all()
        return x[..., : in_blocks(x.shape[-1], False)].sum(-1)

    wrong = made(kernel, lambda x: x.new_empty(x.shape[:-1]))
    assert "ignores the last element" in faults(in_eager(wrong, only=["inner_sizes"]))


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

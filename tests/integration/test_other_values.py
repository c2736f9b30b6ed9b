"""The variants of values and sizes in `stock`."""

import functools
from contextlib import ExitStack

import pytest
import torch

from harness import check
from harness.checks.varying import choose_variants

LAYOUTS = ["floats", "noncontiguous", "offset", "overlap"]


def instead(wrong):
    """Makes a backend that runs another function in the place of the graph."""
    return lambda graph, _: lambda *args: (wrong(*(x for x in args if torch.is_tensor(x))),)


def stock(function, inputs, backend, unsupported=(), **options):
    words = [*LAYOUTS, *unsupported]
    options = {"modes": "stock-default", "blame": False, "unsupported": words, **options}
    return check(function, inputs, **options, **({"backend": backend} if backend else {}))


def one():
    return torch.randn(16)


# By the word that shows it: a function, its inputs, and what is the same on those inputs.
FAULTS = {
    "zeros": (lambda x: x.sign(), one, lambda x: torch.where(x < 0, -1.0, 1.0)),
    "ties": (
        lambda x: x.round(),
        lambda: torch.randn(16).clamp(-3, 3),
        lambda x: (x + 0.5).floor(),
    ),
    "extremes": (lambda x: x.abs(), one, lambda x: (x * x).sqrt()),
    "nonfinite": (lambda x: x.clamp(min=0), one, lambda x: x.where(x > 0, 0)),
    "scalars": (lambda x, s: x * s, lambda: (one(), torch.ones(1)), lambda x, s: x.clone()),
    "vector_sizes": (lambda x: x.sum(), one, lambda x: x[: len(x) // 8 * 8].sum()),
}


@pytest.mark.parametrize("word", FAULTS)
def test_each_kind_shows_a_fault_of_a_backend_that_ordinary_inputs_hide(word):
    function, inputs, wrong = FAULTS[word]
    others = [each for each in FAULTS if each != word]
    report = stock(function, inputs, instead(wrong), others)
    assert not report.ok and f"unsupported={word!r}" in str(report)
    assert stock(function, inputs, instead(function), others).ok
    assert stock(function, inputs, instead(wrong), list(FAULTS)).ok


def test_together_the_variants_still_name_the_one_that_fails():
    function, inputs, wrong = FAULTS["scalars"]
    (failure,) = stock(
        function, inputs, instead(wrong), ["zeros", "extremes", "nonfinite"]
    ).failures
    assert "other numbers than 1 for `s`" in failure.message


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_nobody_is_blamed_where_eager_overflows(dtype):
    def length(x):
        return (x * x).sqrt().clamp(max=torch.finfo(dtype).max / 2)

    right = instead(lambda x: x.abs().clamp(max=torch.finfo(dtype).max / 2))
    report = stock(length, lambda: (one().abs() + 1).to(dtype), right, ["sizes"])
    assert report.ok and not report.torch_faults, report
    assert "extremes in `x`" in " ".join(report.notes["stock-default"])


def test_nobody_is_blamed_where_the_order_of_a_sum_decides_whether_it_overflows():
    backwards = instead(lambda x: functools.reduce(torch.add, x.flip(0).unbind()))
    report = stock(lambda x: x.sum(0), lambda: torch.randn(16, 64), backwards, ["sizes"])
    assert report.ok and not report.torch_faults, report


def test_nobody_is_blamed_for_an_index_among_eagers_overflows():
    def inputs():
        return torch.randn(64, 1000).half(), torch.randn(1000).half()

    wide = instead(lambda x, b: (x.float() * 0.7 + b).argmax(-1))
    report = stock(lambda x, b: (x * 0.7 + b).argmax(-1), inputs, wide, ["sizes"])
    assert report.ok and not report.torch_faults, report


def test_a_variant_that_compiles_nothing_is_said_not_to_have_run(monkeypatch):
    def choose(cell):
        patches.enter_context(torch._dynamo.config.patch(disable=True))
        return choose_variants(cell)

    monkeypatch.setattr("harness.diagnose.variant_faults.choose_variants", choose)
    with ExitStack() as patches:
        report = stock(lambda x: x * 2, one, "aot_eager")
    assert report.ok and "zeros in `x`: torch.compile captured no graph" in str(report.notes)


def test_a_running_mean_of_whole_numbers_is_no_fault():
    def running(x):
        mean = x.new_zeros(())
        for count, each in enumerate(x, 1):
            mean = mean + (each - mean) / count
        return mean

    values = torch.tensor([3.0, -1, 4, 1, -5, 9, -2, -6, 5, -3, -5])
    report = check(
        lambda x: torch.var_mean(x)[1],
        lambda: values.clone(),
        backend=instead(running),
        modes="static-v2-default",
    )
    assert running(values) != 0 and report.ok, report


def test_a_guess_that_eager_refuses_is_a_note_and_no_gap():
    weight = torch.randn(16)
    report = stock(lambda x: x @ weight, one, "aot_eager", unchecked="fail")
    assert report.ok, report
    assert "No later call was made with other sizes than 16" in str(report.notes)


def test_the_size_that_a_weight_fixes_is_left_for_one_before_it():
    linear = torch.nn.Linear(4, 4).requires_grad_(False)
    report = stock(lambda x: linear(x), lambda: torch.randn(5, 4), "aot_eager")
    assert "; other sizes than 5 for `x`." in str(report.notes)


def test_a_zero_with_the_other_sign_is_noted_with_its_variant():
    report = stock(lambda x: -x, one, instead(lambda x: 0 - x))
    assert report.ok and "sign differs from eager's on call 3 (zeros in `x`)" in str(report.notes)


@pytest.mark.skipif(torch.__version__ < "2.13" or torch.__version__ >= "2.14", reason="Its bug.")
def test_a_bug_of_torch_is_listed_and_does_not_fail():
    def inputs():
        return 1 + torch.rand(16, dtype=torch.float64)

    report = stock(lambda x: x.acosh(), inputs, None, ["sizes"])
    assert report.ok and "extremes in `x`" in str(report.torch_faults)

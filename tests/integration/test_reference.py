"""`reference=`, in `check`, `case` and `audit`."""

import numpy
import pytest
import torch
from auditing import ONE, faults, gaps, in_eager, matrix
from planting import check

from harness import DeclarationError, known_bug, op


def norm(x, eps=1e-6):
    wide = x.float() if x.dtype.itemsize < 4 else x
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def other_norm(x):
    return (
        (x / (x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + 1e-6).sqrt()).t().contiguous().t()
    )


def rows(dtype=torch.float32, grad=False):
    return lambda: (torch.randn(5, 64).to(dtype).requires_grad_(grad),)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_rounding_and_other_strides_pass(dtype):
    report = check(other_norm, rows(dtype, grad=True), modes=ONE, reference=norm)
    assert report.ok, report


def test_a_difference_is_told_once_in_eager():
    report = check(lambda x: norm(x, 1e-3), rows(), modes="aot_eager-static-v2", reference=norm)
    assert [(each.kind, each.mode) for each in report.failures] == [("reference", "eager")]
    assert "output[0, 0]: reference" in faults(report)
    assert check(lambda x: norm(x, 1e-3), rows(), modes=ONE, reference=norm, tolerance=1e-2).ok
    marked = known_bug("another eps", kinds="reference")
    assert check(lambda x: norm(x, 1e-3), rows(), modes=ONE, reference=norm, known_bug=marked).ok


def test_a_kernel_that_is_less_precise_than_its_dtype():
    assert not check(lambda x: norm(x.half()).float(), rows(), modes=ONE, reference=norm).ok


def test_written_arguments_and_gradients():
    report = check(lambda x: x.add_(1) * 0, matrix, modes=ONE, reference=lambda x: x.add_(2) * 0)
    assert "its reference: `x` differs" in faults(report)
    report = check(lambda x: x * x.detach(), rows(grad=True), modes=ONE, reference=torch.square)
    assert "its reference: `x.grad` differs" in faults(report)


def test_a_reference_with_no_gradients_is_listed():
    def plain(x):
        return torch.from_numpy(numpy.sin(x.numpy()))

    report = check(lambda x: x.sin(), rows(grad=True), modes=ONE, reference=plain)
    assert report.ok and "The reference has no gradients" in gaps(report), report
    report = in_eager(lambda x: x.sin(), rows(grad=True), reference=plain)
    assert report.ok and "The reference has no gradients" in gaps(report), report


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4,), 2.0))

    def forward(self, x):
        return x * self.weight


def test_a_modules_reference_may_take_self():
    report = check(Scale, matrix, modes=ONE, reference=lambda self, x: self.weight * x)
    assert report.ok and not report.unchecked, report
    report = check(Scale, matrix, modes=ONE, reference=lambda self, x: x * self.weight**2 / 2)
    assert "`self.weight.grad` differs" in faults(report)
    report = check(
        Scale, lambda: matrix()[0].requires_grad_(), modes=ONE, reference=lambda x: x * 2
    )
    assert report.ok and "does not reach `self.weight.grad`" in gaps(report), report


def test_a_later_call_of_a_sequence_is_named():
    def calls():
        yield torch.ones(4)
        yield -torch.ones(4)

    assert "on call 2" in faults(check(lambda x: x.abs(), calls, modes=ONE, reference=torch.clone))


def test_mistakes():
    assert "The reference raised" in faults(check(norm, matrix, modes=ONE, reference=lambda: 0))
    assert "The reference raised" in faults(in_eager(norm, reference=lambda: 0))
    assert "float64[3, 4] (reference)" in faults(in_eager(norm, reference=lambda x: x.double()))
    with pytest.raises(DeclarationError, match="reference= takes a function"):
        check(norm, matrix, reference=3)


@pytest.mark.parametrize("is_sound", [True, False])
def test_an_audit_holds_each_variant_against_it(is_sound):
    @op("(Tensor(a!) out, Tensor x) -> ()")
    def mean_into(out, x):
        out.copy_(x.sum(-1) / (x.shape[-1] if is_sound else 4))

    def plain(out, x):
        out.copy_(x.mean(-1))

    inputs, only = lambda: (torch.empty(3), *matrix()), ["inner_sizes", "dtypes", "empty"]
    report = in_eager(mean_into, inputs, only, reference=plain)
    assert report.ok == is_sound and "the reference" in report.variants, report
    assert is_sound or "its reference: `out` differs" in faults(report)


def test_a_case_shows_it_in_the_summary(project):
    project.write(
        "cases/one.py",
        """
        @case(inputs=vector, modes=TWO, golden=False, reference=lambda x: x * 3)
        def doubles(x):
            return x * 2
        """,
    )
    result = project.run("cases", "--harness-report=out.html", "--harness-report=out.json")
    result.assert_outcomes(failed=2)
    assert result.stdout.str().count("output[1]: reference 3.0, case 2.0") == 1

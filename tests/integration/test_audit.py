"""`audit` and `--harness-audit`, with a planted fault for each kind of variant."""

import os
import signal

import pytest
import torch
from auditing import ONE, audited, faults, flat, matrix
from planting import bump, copy_into, loses_writes
from torch._higher_order_ops import auto_functionalize

from harness import DeclarationError, audit, op
from harness.model.modes import Mode


@op("(Tensor(a!) x) -> ()")
def assumes_contiguous(x):
    torch._check(x.dtype == torch.float32)
    flat(x).add_(torch.arange(1.0, x.numel() + 1))


def test_a_sound_op_passes_every_variant():
    report = audited(copy_into, lambda: (torch.randn(3, 4), torch.randn(3, 4)))
    assert report.ok and not report.torch_faults and not report.skipped, report
    assert set(report.variants) >= {
        *("the plain call", "called twice", "read before and after", "temporaries"),
        *("views of inputs", "views of temporaries", "pieces of one buffer"),
        *("transposed `out`", "strided `x`", "padded `x`", "offset `out`", "offset inputs"),
        *("leading size 7 for `out`, `x`", "one dimension more for `out`, `x`"),
    }


def test_a_kernel_that_assumes_contiguity_until_that_is_declared():
    text = faults(audited(assumes_contiguous))
    assert "writes outside the view of `x`\n  seen with: strided `x`; padded `x`" in text
    assert "silently gives other results when `x`" in text and "seen with: transposed `x`" in text
    assert "unsupported=['strided', 'padded']" in text

    assert "strided" not in faults(audited(assumes_contiguous, unsupported={"x": "strided"}))
    report = audited(assumes_contiguous, unsupported=["noncontiguous"])
    assert report.ok and report.skipped["strided `x`"] == "declared unsupported", report


def test_a_variant_that_eager_refuses_is_skipped_and_counted():
    @op("(Tensor(a!) x) -> ()")
    def checks(x):
        torch._check(x.is_contiguous(), lambda: "x must be contiguous")
        torch._check(x.dtype == torch.float32)
        flat(x).add_(1)

    report = audited(checks)
    assert report.ok and "must be contiguous" in report.skipped["transposed `x`"]
    assert "no rows for `x`" in report.skipped and "7 skipped" in str(report)


def test_a_kernel_that_ignores_the_offset():
    @op("(Tensor x) -> Tensor", fake=lambda x: x.new_empty(x.shape))
    def from_the_start(x):
        return x.as_strided(x.shape, x.stride(), 0).contiguous() + 1

    assert "seen with: offset `x`" in faults(audited(from_the_start))


@pytest.mark.parametrize(
    ("fake", "variant"),
    [
        (torch.empty_like, "transposed `x`"),
        (lambda x: x.new_empty(3, *x.shape[1:]), "leading size 1 for `x`"),
        (lambda x: x.new_empty(x.shape[0], x.shape[-1]), "one dimension more for `x`"),
    ],
)
def test_a_fake_kernel_that_is_right_only_for_the_given_call(fake, variant):
    doubles = op("doubles(Tensor x) -> Tensor", fake=fake)(lambda x: x.contiguous() * 2)
    text = faults(audited(doubles))
    assert "but its fake kernel says" in text and variant in text


def test_a_kernel_that_dies_on_a_layout():
    @op("(Tensor(a!) x) -> ()")
    def fragile(x):
        if x.storage_offset():
            os.kill(os.getpid(), signal.SIGKILL)

    assert "takes its process down: it was killed by SIGKILL" in faults(audited(fragile))


def test_a_fake_kernel_that_fails_only_on_symbolic_sizes_is_the_ops_fault():
    def fake(x):
        return x.new_empty([size if isinstance(size, int) else size + 1 for size in x.shape])

    doubles = op("doubles(Tensor x) -> Tensor", fake=fake)(lambda x: x.contiguous() * 2)
    report = audited(doubles, modes="inductor-dynamic-v2-default", unsupported=["noncontiguous"])
    assert "a sound op with its schema passes here" in faults(report)
    assert report.failures[0].blame.stage == "op"


@pytest.mark.slow
def test_what_goes_wrong_for_any_op_fails_only_a_strict_audit():
    options = {"backend": loses_writes, "modes": "static-v2-default"}
    report = audited(bump, **options)
    assert report.ok and "torch miscompiles these uses of any op" in str(report)
    headings = {failure.message.partition("\n")[0] for failure in report.torch_faults}
    assert any("called twice" in each for each in headings)
    assert not any(each.endswith(", temporaries:") for each in headings)
    assert "def the_plain_call(x):" in faults(audited(bump, strict=True, **options))


def test_a_call_that_is_not_valid_is_no_pass():
    report = audited(copy_into, lambda: (torch.randn(3), torch.randn(4)))
    assert "not valid in eager, so nothing was audited" in faults(report)


@pytest.mark.parametrize(
    ("target", "options", "text"),
    [
        (3, {}, "audit takes an op"),
        ("nowhere::nothing", {}, "audit takes an op"),
        (torch.ops.aten.sin, {}, "one of torch's own ops"),
        (bump, {"unsupported": "stridded"}, "Did you mean 'strided'"),
        (bump, {"unsupported": {"y": "strided"}}, "no argument of the op"),
        (bump, {"expect": []}, "takes no expect="),
        (bump, {"inputs": lambda: (1, 2, 3)}, "do not fit"),
    ],
)
def test_mistakes(target, options, text):
    with pytest.raises(DeclarationError, match=text):
        audit(target, **{"inputs": matrix, **options})


LIBRARY = """
import pytest
import torch

library = torch.library.Library("NAME", "FRAGMENT")
for schema, kernel in {
    "sound(Tensor(a!) x) -> ()": lambda x: (x.add_(1), None)[1],
    "hidden(Tensor x) -> ()": lambda x: (x.add_(1), None)[1],
    "unused(Tensor x) -> ()": lambda x: None,
}.items():
    library.impl(library.define(schema), kernel, "CPU")

@pytest.mark.parametrize("size", range(2, 32))
def test_sound(size):
    x = torch.zeros(size)
    torch.ops.NAME.sound(x)
    assert x.tolist() == [1] * size

def test_hidden():
    torch.ops.NAME.hidden.default(torch.zeros(2))
"""


def test_the_calls_of_existing_tests_are_audited(either):
    name = f"recorded{len(either.options)}"
    either.write("test_ops.py", LIBRARY.replace("NAME", name), prelude="")
    result = either.run(f"--harness-audit={name}", "-o", "harness_audit_calls=0")
    result.assert_outcomes(passed=31)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.re_match_lines(
        [
            rf"\[contract\] {name}::hidden writes to `x`",
            rf"{name}::hidden +0 +1 .* 2 +0 +FAILED",
            rf"{name}::sound +0 +20 .* 0 +0 +ok",
            "1 op that no test called:",
            f"  {name}::unused",
        ]
    )


@pytest.mark.slow
def test_workers_share_the_bound_and_the_declared_layouts(project):
    project.write("test_ops.py", LIBRARY.replace("NAME", "shared_bound"), prelude="")
    declared = "harness_audit_unsupported=shared_bound::s* x:noncontiguous offset sizes ranks"
    result = project.run("--harness-audit=shared_bound", "-n2", "-v", "-o", declared, "-k", "sound")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.re_match_lines(
        [r"skipped: .*strided `x`: declared unsupported", r"shared_bound::sound +1 +20 .* ok"]
    )


def test_an_audit_of_nothing_fails(project):
    project.write("test_ops.py", "def test_nothing():\n    assert 1 + 1 == 2\n", prelude="")
    result = project.run("--harness-audit=misspelt")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["Nothing was audited in 'misspelt'*"])


@pytest.mark.parametrize(("flags", "is_blamed"), [([], True), (["--harness-no-blame"], False)])
def test_an_audit_of_tests_honours_no_blame(project, monkeypatch, flags, is_blamed):
    name = f"blamed{len(flags)}"
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:pytest-golden")
    # With this fault in torch, every op loses its write. One use in one mode is enough to see it.
    monkeypatch.setattr(auto_functionalize, "do_auto_functionalize_v2", lambda *_, **__: None)
    monkeypatch.setattr("harness.api.runners.matrix", lambda: [Mode.parse(ONE)])
    monkeypatch.setattr("harness.auditing.auditing._COVERING", [])
    project.write("test_ops.py", LIBRARY.replace("NAME", name), prelude="")
    result = project.run(f"--harness-audit={name}", "-v", "test_ops.py::test_sound[2]", *flags)
    assert "the plain call:" in result.stdout.str()
    assert ("It first goes wrong in functionalization" in result.stdout.str()) == is_blamed

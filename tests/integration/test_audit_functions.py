"""Audits of autograd Functions and plain callables, and the calls that tests make to them."""

from unittest.mock import Mock

import pytest
import torch
from auditing import audited, faults, flat, gaps, in_eager, matrix

from harness import DeclarationError, audit, op
from harness._torch.autograd import intercepting_functions
from harness.auditing.compiling import ProgramRun


def scaling(factor=2, marks=None):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by):
            ctx.by = by
            if marks:
                ctx.mark_dirty(x)
            return x * by if marks is None else x.mul_(by) if marks else x.data.mul_(by).clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.by * factor / 2, None

    return Scale


def scaled():
    return torch.randn(3, 4, requires_grad=True), 1.5


def test_a_function_as_its_class_or_its_apply():
    report = audited(scaling(), scaled, only=["transposed"])
    assert report.ok and not report.torch_faults and not report.unchecked, report
    assert {"the call and its backward pass", "transposed inputs"} <= set(report.variants)
    assert ".Scale has a backward formula that gives a wrong" in faults(
        in_eager(scaling(1).apply, scaled)
    )


def test_a_function_must_mark_what_it_writes():
    assert in_eager(scaling(marks=True), scaled).ok
    assert "does not mark it as dirty" in faults(in_eager(scaling(marks=False), scaled))


def test_a_plain_function_keeps_its_tuples_dicts_and_keywords():
    def shifted(pair, named, *, dims):
        assert type(pair) is tuple and type(dims) is tuple
        named["out"].copy_(pair[0] + pair[1].sum(dims))

    def inputs():
        pair = torch.randn(3, 4), torch.randn(3, 4)
        return {"pair": pair, "named": {"out": torch.empty(3, 4)}, "dims": (0,)}

    report = audited(shifted, inputs, only=["strided"])
    assert report.ok and not report.skipped and not report.torch_faults, report
    assert "read before and after" in report.variants


def test_a_plain_function_that_assumes_a_layout():
    report = in_eager(lambda x: flat(x).view(x.shape) * 2, only=["transposed"])
    assert "silently gives other results when `x`" in faults(report)


def test_the_ops_of_a_function_get_their_contracts():
    @op("(Tensor x) -> Tensor", fake=lambda x: x.new_empty(1))
    def lies(x):
        return x + 1

    assert "but its fake kernel says" in faults(in_eager(lambda x: lies(x) * 2))


def test_a_graph_break_is_listed_and_a_miscompile_fails():
    def breaks(x):
        torch._dynamo.graph_break()
        return x * 2

    report = audited(breaks, only=[])
    assert report.ok and "is not compiled as one graph" in gaps(report), report
    assert "graph_break()" in gaps(report)
    report = audited(lambda x: x + torch.compiler.is_compiling(), only=[])
    assert "the plain call" in faults(report)


@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_long_function_is_compiled_less_and_says_so(monkeypatch, is_opaque):
    def long(x):
        for _ in range(101):
            x = x + 1
        return x

    compiled = []
    monkeypatch.setattr(ProgramRun, "run", lambda self: compiled.extend(self.spec.modes) or [])
    inner = op("(Tensor x) -> Tensor", fake=torch.empty_like)(long) if is_opaque else long
    report = audited(lambda x: inner(x), modes=None, only=[])
    assert ("runs 101 ops" in gaps(report)) == ("called twice" in report.skipped) != is_opaque
    assert len(compiled) > 16 if is_opaque else len(compiled) == 6


def test_calls_are_seen_in_each_style_and_nothing_else_changes():
    class Separate(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x, by: x * by)
        setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]))
        backward = staticmethod(lambda ctx, grad: (grad * ctx.by, None))

    class Inheriting(scaling()): ...

    def around(function, args, proceed, node):
        seen.append((function, args[1], torch.is_grad_enabled()))
        result = proceed()
        assert not result.requires_grad
        return result

    seen, functions = [], (Separate, Inheriting)
    bound, before = [each.apply for each in functions], [dict(vars(each)) for each in functions]
    x, by = scaled()
    with intercepting_functions(functions.__contains__, around):
        for apply in bound:
            assert torch.autograd.grad(apply(x, by).sum(), x)[0].eq(by).all()
            with torch.no_grad():
                apply(x, by)
        assert seen == [(each, by, grad) for each in functions for grad in (True, False)]
        for run in (bound[1], torch.compiler.disable(bound[1])):
            compiled = torch.compile(lambda x, run=run: run(x + 1, by), backend="aot_eager")
            assert torch.autograd.grad(compiled(x).sum(), x)[0].eq(by).all()
        assert torch.vmap(torch.func.grad(lambda x: bound[0](x, by).sum()))(x).eq(by).all()
    assert [dict(vars(each)) for each in functions] == before


def test_keywords_for_apply_are_refused():
    with pytest.raises(DeclarationError, match="takes no keywords"):
        audit(scaling(), lambda: {"x": matrix()[0], "by": 2})


PACKAGE = """
import torch

class Half(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 1

class Idle(Half): ...

half = Half.apply

def define(name, kernel, fake):
    schema = "(Tensor x) -> Tensor"
    torch.library.custom_op(f"shipped::{name}", kernel, mutates_args=(), schema=schema)
    torch.library.register_fake(f"shipped::{name}", fake)

define("served", lambda x: x * 2, torch.empty_like)
define("trained", lambda x: x * 2, torch.empty_like)
define("gram", lambda x: x @ x.mT, lambda x: x.new_empty(len(x), len(x)))
"""
TESTS = """
import pytest
import torch
from shipped import half

def test_all():
    weight = torch.nn.Parameter(torch.randn(2, 3))
    half(weight).sum().backward()
    torch.compile(lambda x: half(x), backend="aot_eager", fullgraph=True)(weight).sum().backward()
    torch.ops.shipped.served(weight)
    with pytest.raises(RuntimeError):
        torch.ops.shipped.trained(weight).sum().backward()
    with torch.autocast("cpu"):
        torch.ops.shipped.gram(weight.detach())
"""


def test_a_package_is_recorded_with_its_gradients_and_autocast(project, monkeypatch):
    monkeypatch.setattr("harness.auditing.eager_audit.EagerAudit.variants", lambda self: None)
    project.write("shipped.py", PACKAGE, prelude="")
    project.write("test_shipped.py", TESTS, prelude="")
    result = project.run("--harness-audit=shipped", "--harness-modes=eager")
    result.assert_outcomes(passed=1)
    result.stdout.re_match_lines(
        [
            r".*shipped.Half has a backward formula that gives a wrong gradient",
            r".*declare it: `shipped.Half derivative` in harness_audit_unsupported",
            r".*shipped::gram returns `output` with dtype torch.bfloat16",
            r".*shipped::trained has no backward formula",
            r"shipped::served .* ok",
            r"  shipped.Idle",
        ]
    )


def test_an_interrupted_audit_does_not_say_that_no_test_made_the_calls(project, monkeypatch):
    monkeypatch.setattr(
        "harness.auditing.auditing.Auditor.audit", Mock(side_effect=KeyboardInterrupt)
    )
    project.write("ended.py", PACKAGE.replace("shipped", "ended"), prelude="")
    project.write("test_ended.py", TESTS.replace("shipped", "ended"), prelude="")
    result = project.pytester.runpytest_inprocess("--harness-audit=ended", no_reraise_ctrlc=True)
    result.stdout.re_match_lines(
        [r"ended.Half .* not audited: the run ended first", "  ended.Idle"]
    )

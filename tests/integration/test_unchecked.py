"""What a verdict leaves out is listed, and what can be closed is closed."""

import pytest
import torch
from planting import ONE, bump, check, copy_into, only_failure, vector
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch.testing._internal.two_tensor import TwoTensor

from harness import DeclarationError, audit, calls, compiles, op

AOT = f"aot_eager-{ONE}"


def kernel(function):
    return op("kernel(Tensor x) -> Tensor", fake=torch.empty_like)(function)


def half(x):
    out = torch.empty_like(x)
    out[:2] = x[:2]
    return out


def accumulate_into_empty(x):
    out = torch.empty_like(x)
    ADD(out, x)
    return out


ADD = op("add(Tensor(a!) out, Tensor x) -> ()")(lambda out, x: (out.add_(x), None)[1])
IDLE = op("idle(Tensor(a!) out) -> ()")(lambda out: None)
HALF, ALLOCATE = kernel(half), kernel(lambda x: torch.empty_like(x))
FORGOT = kernel(lambda x: torch.empty_like(x).add_(x))
SCATTER = kernel(lambda x: torch.empty_like(x).index_add_(0, torch.tensor([0]), x[:1]))


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: FORGOT(x) * 2, "computes `output` from memory that it never wrote"),
        (lambda x: SCATTER(x), "computes `output`"),
        (accumulate_into_empty, "computes `output`"),
        (lambda x: ALLOCATE(x), "leaves memory unwritten"),
        (lambda x: (out := torch.empty_like(x), IDLE(out))[0], "leaves memory unwritten"),
        (lambda x: HALF(x).sum(), "leaves memory unwritten"),
    ],
)
def test_garbage_in_a_result_breaks_the_contract(function, text):
    report = check(function, vector, backend="eager", modes=ONE)
    assert text in only_failure(report, "contract") and "torch.zeros" in str(report)


@pytest.mark.parametrize(
    ("function", "codes"),
    [
        (lambda x: HALF(x), ["uninitialised"]),
        (lambda x: (padded := HALF(x) * 2, bump(padded))[0], ["uninitialised"]),
        (lambda x: HALF(x)[:2].sum(), []),
        (lambda x: (out := ALLOCATE(x), copy_into(out, x))[0], []),
        (lambda x: (FORGOT(x), x + 1)[1], []),
    ],
)
def test_padding_and_a_buffer_that_is_filled_later_pass(function, codes):
    report = check(function, vector, backend="eager", modes=ONE)
    assert report.ok and [each.code for each in report.unchecked] == codes, report


def test_an_audit_finds_garbage_and_lists_padding():
    options = {"modes": AOT, "unsupported": ["sizes", "ranks", "noncontiguous", "offset", "pieces"]}
    assert "never wrote" in str(audit(FORGOT, vector, **options).failures)
    padded = audit(HALF, vector, **options)
    assert padded.ok and [each.code for each in padded.unchecked] == ["uninitialised"]
    assert not audit(HALF, vector, unchecked="fail", **options).ok


def learning():
    return torch.ones(4, requires_grad=True)


@pytest.mark.parametrize(
    ("code", "function", "inputs", "options"),
    [
        ("all_nan", lambda x: (-x).sqrt(), vector, {}),
        ("gradient", lambda x: x.exp().add_(1), learning, {}),
        ("gradient", lambda x: x + 1, learning, {"modes": "static-v2-inference"}),
        ("mode", lambda x: x + 1, lambda: torch.ones(1), {"modes": "dynamic-v2-default"}),
        ("mode", lambda x: x + 1, vector, {"cuda_graphs": True}),
        ("contract", lambda x: (bump(x), x + 1), lambda: TwoTensor(*vector(), *vector()), {}),
        ("expectation", lambda x: x + 1, vector, {"expect": compiles(1, modes="dynamic")}),
    ],
)
def test_a_gap_is_listed_and_can_fail(code, function, inputs, options):
    options = {"backend": "eager", "modes": ONE, **options}
    report = check(function, inputs, **options)
    (gap,) = report.unchecked
    assert report.ok and gap.code == code and gap.modes == tuple(report.modes)
    assert f"not checked [{code}]: {gap.sentence}" in str(report)
    assert gap.sentence in only_failure(
        check(function, inputs, unchecked="fail", **options), "unchecked"
    )


def test_a_whole_check_has_no_gap():
    report = check(lambda x: x.sin(), learning, modes="aot_eager-v2", unchecked="fail")
    assert report.ok and report.unchecked == []
    with pytest.raises(DeclarationError, match='unchecked= takes "list" or "fail"'):
        check(torch.sin, vector, unchecked=True)


@pytest.mark.parametrize("namespace", ["quantization_kernels", "sparse", "inductor", "c10d_mine"])
def test_contracts_go_by_who_registered_the_op(namespace):
    @torch.library.custom_op(f"{namespace}::hidden_write", mutates_args=())
    def hidden_write(x: torch.Tensor) -> torch.Tensor:
        return x.mul_(2).clone()

    hidden_write.register_fake(torch.empty_like)
    only_failure(check(lambda x: hidden_write(x), vector, backend="eager", modes=ONE), "contract")


def test_torchs_own_ops_outside_aten_are_examined():
    import torch.ao.quantization.fx._decomposed

    from harness._torch.ops.library import is_opaque

    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    assert is_opaque(quantize) and not is_opaque(torch.ops.aten.add.Tensor)
    report = check(lambda x: quantize(x, 0.1, 0, -128, 127, torch.int8), vector, modes=AOT)
    assert report.ok and not report.unchecked


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, grad: grad * -1)


def negates_gradients(graph, examples):
    return lambda *args: graph(
        *[Negated.apply(x) if getattr(x, "requires_grad", 0) else x for x in args]
    )


def jagged(grad):
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=grad)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (
            torch.nn.functional.linear,
            lambda: (jagged(False), torch.randn(5, 3, requires_grad=True)),
        ),
        (torch.sin, lambda: (jagged(True),)),
        (torch.sin, lambda: TwoTensor(torch.randn(4), torch.randn(4)).requires_grad_()),
        (lambda x: (x * 2).to_sparse(), learning),
        (lambda w: torch.nn.functional.embedding(torch.tensor([0]), w[:, None] * 1), learning),
    ],
    ids=["nested result", "nested leaf", "subclass", "sparse result", "embedding"],
)
def test_gradients_through_other_kinds_of_tensor(function, inputs):
    options = {"modes": ONE, "graph_breaks": range(3)}
    sound = check(lambda *args: function(*args), inputs, backend="eager", **options)
    assert sound.ok and not sound.unchecked, sound
    only_failure(
        check(lambda *args: function(*args), inputs, backend=negates_gradients, **options),
        "gradient",
    )


def test_an_exception_of_the_harness_is_not_the_cases_fault(monkeypatch):
    monkeypatch.setattr("harness.capture.backward.dense_gradient", lambda leaf: 1 / 0)
    message = only_failure(check(torch.sin, learning, modes=AOT), "crash")
    assert "Internal error of the harness" in message and "The case is at fault" not in message


@pytest.mark.parametrize(
    ("wrapper", "version", "found"),
    [
        (auto_functionalized, "v1", 1),
        (auto_functionalized, "v2", 1),
        (auto_functionalized_v2, "v2", 1),
        (auto_functionalized_v2, "v1", 0),
    ],
)
def test_the_wrapper_is_counted(wrapper, version, found):
    def holds(n):
        expect = calls(wrapper, n, modes="aot_eager")
        return check(
            lambda x: bump(x), vector, modes=f"aot_eager-static-{version}-default", expect=expect
        ).ok

    assert holds(found) and not holds(1 - found)


@pytest.mark.parametrize(
    ("n", "holds"),
    [(range(1, 3), True), (range(2), False), ((2, 2), True), ((3, None), False), ((None, 5), True)],
)
def test_a_count_takes_a_range(n, holds):
    report = check(
        lambda x: (bump(x), bump(x)), vector, backend="eager", modes=ONE, expect=calls(bump, n)
    )
    assert report.ok if holds else f"bump, {n}): the dynamo graph calls it 2 times" in str(report)


@pytest.mark.parametrize("n", [range(0), (2, 1), (-1, 2), [1, 2], (1, 2, 3), 1.0, True])
def test_a_range_that_makes_no_sense(n):
    with pytest.raises(DeclarationError, match="a range of counts"):
        calls(bump, n)

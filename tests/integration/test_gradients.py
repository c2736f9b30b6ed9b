"""The backward pass, with planted faults."""

import pytest
import torch
from planting import ONE, bump, check, only_failure

import harness
from harness import op

AOT = f"aot_eager-{ONE}"


def square():
    return torch.randn(4, 4, requires_grad=True)


def with_backward(fault):
    """A backend whose first result passes its gradient through `fault`."""

    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, grad):
            return fault(grad)

    def faulty(graph, examples):
        def run(*args):
            first, *rest = graph(*args)
            return [Faulty.apply(first), *rest]

        return run

    return faulty


@pytest.mark.parametrize(
    "fault",
    [torch.t, lambda grad: grad.mean().expand(4, 4), torch.ones_like, lambda grad: None],
    ids=["transposed", "averaged", "ignored", "dropped"],
)
def test_faults_that_uniform_cotangents_would_hide(fault):
    report = check(lambda x: x * 2, square, modes=ONE, backend=with_backward(fault))
    assert "`x.grad` differs in" in only_failure(report, "gradient")


def test_a_result_that_lost_its_history():
    def detaching(graph, examples):
        return lambda *args: [each.detach() for each in graph(*args)]

    only_failure(check(lambda x: x * 2, square, modes=ONE, backend=detaching), "gradient")


def test_parameters_are_compared_and_their_grad_is_left_alone():
    module = torch.nn.Linear(4, 4)
    module.bias.grad = kept = torch.ones(4)
    report = check(module, lambda: torch.randn(4, 4), modes=ONE, backend=with_backward(torch.neg))
    message = only_failure(report, "gradient")
    assert "`self.weight.grad`" in message and "`self.bias.grad`" in message
    assert module.weight.grad is None and module.bias.grad is kept and kept.sum() == 4


def test_the_gradient_through_a_written_argument():
    def scales_silently(graph, examples):
        return lambda x: (x.data.mul_(3), ())[1]

    def triple(x):
        x.mul_(3)

    assert check(triple, lambda: square() * 1, modes="aot_eager-v2-default").ok
    report = check(triple, lambda: square() * 1, modes=ONE, backend=scales_silently)
    assert "`(leaf of x).grad` differs" in only_failure(report, "gradient")


def test_a_backward_pass_that_clobbers_an_input():
    seen = []

    def clobbering(graph, examples):
        run = with_backward(lambda grad: (seen[-1].data.zero_(), grad)[1])(graph, examples)
        return lambda x: (seen.append(x), run(x))[1]

    report = check(lambda x: x * 2, square, modes=ONE, backend=clobbering)
    assert "After the backward pass, `x` differs" in only_failure(report, "gradient")


def test_a_compiled_backward_that_raises():
    report = check(lambda x: x * 2, square, modes=ONE, backend=with_backward(lambda grad: 1 / 0))
    assert "raised in its backward pass" in only_failure(report, "crash")


def test_a_named_tolerance_covers_a_gradient():
    options = {"modes": "static-v2", "backend": with_backward(lambda grad: grad * 1.001)}
    assert not check(lambda x: x * 2, square, **options).ok
    report = check(lambda x: x * 2, square, tolerance={"x.grad": 0.01}, **options)
    assert report.ok, report


def test_backward_graphs_are_kept_and_inference_says_what_it_checked():
    report = check(lambda x, unused: x.sin(), lambda: (square(), square()), modes="inductor-v2")
    assert report.ok, report
    for mode, graphs in report.graphs.items():
        if "inference" in mode:
            assert list(graphs) == ["aot", "post_grad"]
            assert "only the forward pass is checked" in report.notes[mode][0]
        else:
            assert "cos" in graphs["aot_backward"] and "cos" in graphs["post_grad_backward"]
            assert "cos" not in graphs["post_grad"]


def test_a_program_that_autograd_refuses_is_checked_forward_with_a_note():
    def overwrites(x):
        return x.exp().add_(1)

    report = check(overwrites, square, modes=ONE, backend="eager")
    assert report.ok and "No gradient was compared" in str(report.notes)


def test_a_backward_that_is_broken_in_eager_is_the_cases_fault():
    forward = op("broken(Tensor x) -> Tensor")(lambda x: x * 2)
    torch.library.register_autograd(forward, lambda context, grad: grad[0, :2])
    message = only_failure(check(lambda x: forward(x), square, modes=AOT), "crash")
    assert "The case is at fault" in message and "its backward pass raised" in message


def test_a_forward_only_op_on_a_parameter_is_no_false_alarm():
    scale = op("scale(Tensor(a!) x, Tensor w) -> ()")(lambda x, w: (x.mul_(w), None)[1])
    report = check(lambda x, w: scale(x, w), lambda: (torch.randn(4, 4), square()), modes=AOT)
    assert report.ok, report


def test_ops_in_the_backward_pass_have_their_contract_checked():
    forward = op("doubled(Tensor x) -> Tensor")(lambda x: x * 2)
    backward = op("in_place(Tensor grad) -> Tensor")(lambda grad: grad.mul_(2).clone())
    torch.library.register_autograd(forward, lambda context, grad: backward(grad))
    report = check(lambda x: forward(x), square, modes=AOT)
    assert "in_place writes to `grad`" in report.failures[0].message


def test_a_wrong_gradient_gets_its_stage_and_a_reproducer():
    halve = op("halve(Tensor x) -> Tensor")(lambda x: x / 2)
    torch.library.register_autograd(halve, lambda context, grad: grad / 2)

    def program(weight, state):
        bump(state)
        return halve(weight) * state

    backend, inputs = with_backward(torch.neg), lambda: (square(), torch.randn(4))
    report = harness.check(program, inputs, modes=ONE, backend=backend)
    (failure,) = report.failures
    assert failure.blame.stage == "backend" and failure.blame.reproducer, failure


def test_a_tiny_gradient_is_still_compared():
    report = check(lambda x: x * 1e-7, square, modes=ONE, backend=with_backward(torch.zeros_like))
    only_failure(report, "gradient")


def test_long_sums_and_gradients_that_cancel_are_no_false_alarm():
    module = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.LayerNorm(64)
    )
    report = check(module, lambda: torch.randn(1024, 64), modes=f"inductor-{ONE}")
    assert report.ok, report


def test_a_backward_kernel_that_refuses_is_no_forward_only_program():
    def refuse(context, grad):
        raise RuntimeError("this kernel is not implemented for float32")

    forward = op("refusing(Tensor x) -> Tensor")(lambda x: x * 2)
    torch.library.register_autograd(forward, refuse)
    only_failure(check(lambda x: forward(x), square, modes=ONE, backend="eager"), "crash")

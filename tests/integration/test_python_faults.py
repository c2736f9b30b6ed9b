"""Cases: stale graphs, errors that only eager raises, order, tangents, NumPy and dropped casts."""

import collections

import numpy
import pytest
import torch
from torch._dynamo.side_effects import SideEffects
from torch.autograd import forward_ad

from harness import check

AOT, INDUCTOR = "aot_eager-static-v2-default", "inductor-static-v2-default"


def with_backend(function, inputs, backend, **options):
    return check(function, inputs, backend=backend, modes="static-v2-default", **options)


def as_traced(graph, _):
    return graph


def test_a_stale_graph_is_called_that():
    def calls():
        net = torch.nn.Sequential(torch.nn.Linear(3, 2)).requires_grad_(False)
        yield net, torch.ones(3)
        net[0].register_forward_hook(lambda module, args, out: out * 0)
        yield net, torch.ones(3)

    said = str(check(lambda net, x: net(x), calls, modes=AOT, blame=False))
    assert "reused the graph of an earlier one, which may be stale" in said
    assert "`net.0._forward_hooks[" in said


def test_a_graph_is_not_called_stale_if_nothing_has_changed():
    def second_call_wrong(graph, _):
        steps = iter([0, 1])
        return lambda x: (graph(x)[0] + next(steps),)

    report = with_backend(lambda x: x * 2, lambda: torch.ones(2), second_call_wrong, blame=False)
    assert not report.ok and "stale" not in str(report)


def out_of_range():
    return torch.ones(3), torch.tensor([1, 7])


def pick(x, index):
    return x[index]


def lenient(graph, _):
    return lambda *args: (torch.zeros(2),)


def test_a_result_where_eager_raises_is_the_compilers_fault():
    (failure,) = with_backend(pick, out_of_range, lenient).failures
    assert "returns a result, though eager raises IndexError" in failure.message
    assert failure.blame.stage == "backend" and failure.blame.reproducer, failure


def test_the_case_is_at_fault_if_both_raise():
    assert "The case is at fault" in str(with_backend(pick, out_of_range, as_traced))


def renew(x, recent):
    recent["a"] = recent.pop("a")
    return x + 1


def test_the_order_of_a_dict_is_compared(monkeypatch):
    def inputs():
        return torch.ones(2), collections.OrderedDict(a=1, b=2)

    assert check(renew, inputs, modes=AOT).ok
    monkeypatch.setattr(SideEffects, "codegen_update_mutated", lambda *args, **kwargs: None)
    assert "has its keys in another order" in str(check(renew, inputs, modes=AOT, blame=False))


def test_tangents_are_compared():
    def dropping(graph, _):
        return lambda x: graph(forward_ad.unpack_dual(x).primal)

    def inputs():
        return forward_ad.make_dual(torch.randn(3), torch.ones(3))

    with forward_ad.dual_level():
        assert with_backend(lambda x: x.sin(), inputs, as_traced).ok
        assert "(its tangent)" in str(
            with_backend(lambda x: x.sin(), inputs, dropping, blame=False)
        )


def off_by_one(graph, _):
    return lambda *args: (graph(*args)[0] + 1,)


def test_numpy_arguments_get_blame_and_a_reproducer():
    report = with_backend(lambda a: numpy.abs(a), lambda: numpy.random.randn(4), off_by_one)
    (failure,) = report.failures
    assert failure.blame.stage == "backend" and failure.blame.reproducer, failure


def round_trip(w):
    return w.half().float()


def test_a_dropped_cast_is_noted_with_its_line_and_passes():
    report = check(round_trip, lambda: torch.randn(64), modes=INDUCTOR)
    assert report.ok and "`return w.half().float()`" in str(report.notes)
    assert "emulate_precision_casts" in str(report.notes)


def test_a_cast_that_changes_nothing_gets_no_note():
    report = check(round_trip, lambda: torch.arange(64.0), modes=INDUCTOR)
    assert report.ok and "emulate" not in str(report.notes)


def count_maxima(logits):
    scaled = logits / 3.3
    return (scaled == scaled.amax(-1, keepdim=True)).sum(-1)


@pytest.mark.slow
def test_a_failure_that_the_setting_mends_names_it():
    report = check(count_maxima, lambda: torch.randn(4, 64).bfloat16(), modes=INDUCTOR)
    assert "`scaled = logits / 3.3`" in str(report) and "emulate_precision_casts" in str(report)


@pytest.mark.slow
def test_a_package_that_takes_another_size_is_listed():
    def calls():
        yield torch.ones(2)
        yield torch.ones(4)

    report = check(lambda x: x * 2, calls, modes="aoti-static")
    assert report.ok and "for which it was not exported" in str(report.torch_faults)

"""The loop that makes a scenario's calls."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch

from harness.engine.play import PlayError, play
from harness.engine.scenario import Inputs, Scenario


def scenario(target, factory=lambda size: torch.ones(size)):
    calls = [Inputs(factory, (size,), {}, f"size {size}") for size in (2, 3)]
    return Scenario(target, {}, calls, "cpu", inference=False, cuda_graphs=False)


def as_it_is(function):
    return function


def test_each_call_is_recorded_and_cannot_be_edited():
    seen = play(scenario(lambda x: x.add_(1).sum()), as_it_is)
    assert [float(call.after.values(call.after.view("output"))) for call in seen.calls] == [4, 6]
    assert seen.inputs.order == ["x"] and seen.inputs.resizable == ["x"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen.calls[0].remark = "edited"


@pytest.mark.parametrize(("records", "events"), [(True, "0fb.1fb."), (False, "0f.1f.")])
def test_an_observer_is_around_the_call_and_its_backward_pass(records, events):
    @contextmanager
    def observer(arguments):
        order.append(str(arguments.index))
        yield
        order.append(".")

    def function(x):
        order.append("f")
        (y := x * 2).register_hook(lambda grad: order.append("b"))
        return y

    order, made = [], scenario(torch.neg, lambda size: torch.ones(size, requires_grad=True))
    seen = play(made, lambda _: function, observer, None, records)
    assert "".join(order) == events and len(seen.calls) == 2 * records


@pytest.mark.parametrize(
    ("made", "phase"),
    [
        (scenario(lambda x: x.view(2)), "forward"),
        (scenario(lambda x: x, lambda size: torch.ones(2).view(size)), "factory"),
    ],
)
def test_an_error_says_where_it_was_and_keeps_the_calls_before_it(made, phase):
    with pytest.raises(PlayError) as caught:
        play(made, as_it_is)
    stop = caught.value
    assert (stop.phase, stop.call, len(stop.done.calls)) == (phase, 1, 1)
    assert isinstance(stop.error, RuntimeError)

"""A generator as `inputs`: each side carries its own state and results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from planting import ONE, bump, check, check_planted, only_failure

import harness

EAGER = f"aot_eager-{ONE}"


def advance(x, cache):
    bump(cache)
    return x + cache


def decoding():
    x, cache = torch.randn(4), torch.zeros(4)
    for _ in range(4):
        x = yield x, cache


def skips_third_write(graph, examples):
    def run(*args):
        is_third = any(bool((each == 2).all()) for each in args)
        return graph(*[each.clone() if is_third else each for each in args])

    return run


def test_a_sound_sequence_passes_and_gets_each_result():
    received = []

    def inputs():
        received.append((yield torch.ones(2), torch.zeros(2)).tolist())
        received.append((yield {"x": torch.ones(3), "cache": torch.ones(3)}).tolist())

    report = check(advance, inputs, modes="aot_eager-v2")
    assert report.ok, report
    assert set(map(tuple, received)) == {(2, 2), (3, 3, 3)}


def test_a_failure_names_the_call_and_its_reproducer_makes_those_before():
    report = harness.check(advance, decoding, backend=skips_third_write, modes=ONE)
    assert "on call 3" in report.failures[-1].message, report
    script = Path(report.failures[0].blame.reproducer).read_text()
    assert script.count("sequence.send(output)") >= 2


def test_each_side_goes_on_from_its_own_results():
    seen = []

    def doubles(tensors, outputs):
        seen.append(tensors[0].tolist())
        return [outputs[0] * 2]

    def inputs():
        yield (yield torch.ones(1))

    assert not check_planted(lambda x: x + 1, doubles, inputs)
    assert seen == [[1.0], [4.0]]


def test_fresh_inputs_start_from_the_same_bytes():
    unseeded = torch.Generator()

    def inputs():
        for _ in range(2):
            unseeded.seed()
            yield torch.randn(4, generator=unseeded)

    assert check(torch.sin, inputs, modes=EAGER)


def test_weights_that_are_loaded_between_calls():
    layer = torch.nn.Linear(2, 2).requires_grad_(False)
    start = layer.weight.clone()

    def inputs():
        yield torch.ones(2)
        layer.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
        yield torch.ones(2)

    def freezes(graph, examples):
        kept = []
        return lambda *args: graph(*(kept or kept.extend(x.clone() for x in args) or kept))

    assert check(layer, inputs, modes=[EAGER, "export-static"])
    assert "on call 2" in only_failure(check(layer, inputs, backend=freezes, modes=ONE), "output")
    assert torch.equal(layer.weight, start)


def training():
    weight = torch.randn(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        (yield weight).backward()
        optimizer.step()
        optimizer.zero_grad()


def halves_gradients(graph, examples):
    return lambda *args: graph(*[each / 2 + each.detach() / 2 for each in args])


def loss(weight):
    return weight.square().sum()


@pytest.mark.slow
def test_a_training_loop_makes_its_own_backward_passes():
    report = check(loss, training, modes="aot_eager-static-v2")
    assert report.ok, report
    assert "no backward pass" in report.not_run["aot_eager-static-v2-inference"]
    wrong = harness.check(loss, training, backend=halves_gradients, modes=ONE)
    gradient = next(each for each in wrong.failures if each.kind == "gradient")
    assert "`weight.grad` differs" in gradient.message
    assert "on call 1" in gradient.message
    done = subprocess.run([sys.executable, gradient.blame.reproducer], capture_output=True)
    assert b"AssertionError" in done.stderr


def empty():
    return
    yield


def raising():
    yield torch.ones(2)
    raise KeyError("no such request")


@pytest.mark.parametrize(
    ("inputs", "said"), [(empty, "before it had yielded"), (raising, "on call 2.*no such request")]
)
def test_a_broken_generator_is_the_cases_fault(inputs, said):
    message = only_failure(check(torch.sin, inputs, modes=EAGER), "crash")
    assert "The case is at fault" in message
    assert re.search(said, message), message


def test_an_audit_takes_no_sequence():
    with pytest.raises(harness.DeclarationError, match="no generator"):
        harness.audit(bump, raising)

"""`play`: the one loop that makes a scenario's calls."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from harness._torch.devices import running_on
from harness._torch.isolation import seed
from harness._torch.moved import raise_if_moved
from harness.compare.memory import holds_large_copies
from harness.compare.snapshot import Call
from harness.engine.captured import captured_variables, owner_of
from harness.engine.recording import Arguments, CallRecorder
from harness.engine.restoring import preserved
from harness.engine.scenario import CALL_SEEDS, INPUT_SEEDS, MODULE_SEED, Scenario, making_tensors
from harness.engine.target import Target, argument_names, instantiate
from harness.runners.runner import InputSummary

Wrap = Callable[[Target], Target]
# Gets a call's arguments, and gives the context for that call and its backward pass.
Observer = Callable[[Arguments], AbstractContextManager[object]]
Phase = Literal["constructor", "factory", "forward", "backward"]


@dataclass(frozen=True)
class Observation:
    """What the calls of one run were given, and what they left."""

    calls: tuple[Call, ...] = ()
    inputs: InputSummary = field(default_factory=InputSummary)


class PlayError(Exception):
    """A run raised. `done` has the calls before it."""

    def __init__(self, error: Exception, phase: Phase, call: int, done: Observation) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.error, self.phase, self.call, self.done = error, phase, call, done


def play(
    scenario: Scenario,
    wrap: Wrap,
    observer: Observer = lambda _: nullcontext(),
    reference: Observation | None = None,
    records: bool = True,
) -> Observation:
    """Makes each call on fresh arguments, and then restores the state that the calls reached.

    With a `reference`, each call begins from the same bytes as its twin there. Without `records`,
    nothing is copied and no backward pass is made, so only the observer learns anything.
    """
    seen, index = Observation(), 0
    allocated: dict[int, object] = {}
    phase: Phase = "constructor"
    try:
        with making_tensors(scenario.device, MODULE_SEED):
            function = instantiate(scenario.target, scenario.params, scenario.device)
        owner, captured = owner_of(function), captured_variables(function)
        with (
            preserved(owner, captured, scenario.calls[0].factory) as restore_later,
            _grad_mode(scenario.inference),
        ):
            wrapped = wrap(function)
            for index, inputs in enumerate(scenario.calls):
                phase = "factory"
                if holds_large_copies():  # A compile leaves the last call's arguments in cycles.
                    gc.collect()
                with making_tensors(scenario.device, INPUT_SEEDS + index):
                    args, kwargs = inputs.make()
                restore_later([args, kwargs])
                order = argument_names(function, len(args))
                arguments = Arguments(index, args, kwargs, order, owner, captured)
                summary = replace(seen.inputs, order=order) if index else arguments.summary()
                seen = replace(seen, inputs=summary)
                phase = "forward"
                with observer(arguments):
                    twin = reference.calls[index] if reference else None
                    recorder = CallRecorder(arguments, twin, allocated) if records else None
                    result = _call(wrapped, arguments, scenario)
                    if recorder:
                        call = recorder.forward(result, may_recycle=scenario.cuda_graphs)
                        phase = "backward"
                        seen = replace(seen, calls=(*seen.calls, recorder.backward(call)))
                del args, kwargs, arguments, recorder, result  # Before the next are made.
    except Exception as error:
        raise_if_moved(error)
        raise PlayError(error, phase, index, seen) from error
    return seen


def _call(function: Target, arguments: Arguments, scenario: Scenario) -> object:
    seed(CALL_SEEDS + arguments.index)
    if scenario.cuda_graphs:
        torch.compiler.cudagraph_mark_step_begin()
    with running_on(scenario.device):
        return function(*arguments.args, **arguments.kwargs)


@contextmanager
def _grad_mode(inference: bool) -> Iterator[None]:
    with torch.inference_mode(inference), torch.set_grad_enabled(not inference):
        yield

"""`play`: the one loop that makes a scenario's calls."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from harness._torch.devices import waiting_for
from harness._torch.isolation import seed
from harness._torch.moved import raise_if_moved
from harness.compare.memory import holds_large_copies
from harness.compare.snapshot import Call
from harness.engine.arguments import Arguments
from harness.engine.backward import BackwardError, Under
from harness.engine.captured import captured_variables, owner_of
from harness.engine.recording import CallRecorder
from harness.engine.restoring import Undo, save_reused
from harness.engine.scenario import CALL_SEEDS, INPUT_SEEDS, MODULE_SEED, Scenario, making_tensors
from harness.engine.state import Made
from harness.engine.target import Target, argument_names, instantiate
from harness.runners.runner import InputSummary

Wrap = Callable[[Target], Target]
# Gets a call's arguments, and gives the context for that call and its backward pass.
Observer = Callable[[Arguments], AbstractContextManager[object]]
Phase = Literal["constructor", "factory", "state", "forward", "backward", "harness"]


@dataclass(frozen=True)
class Observation:
    """What the calls of one run were given, and what they left."""

    calls: tuple[Call, ...] = ()
    inputs: InputSummary = field(default_factory=InputSummary)

    @property
    def passes(self) -> list[Call]:
        """Each call, followed by its backward pass if it has one."""
        return [each for call in self.calls for each in (call, call.backward) if each]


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
    under: Under = nullcontext,
    notes_made: bool = False,
) -> Observation:
    """Makes each call on fresh arguments, and then restores the state that the calls reached.

    With a `reference`, each call begins from the same bytes as its twin there. Without `records`,
    nothing is copied and no backward pass is made, so only the observer learns anything. A mode
    that is given as `under` sees the case's own ops, and none of the harness's.
    """
    seen, index, state = Observation(), 0, scenario.state
    allocated: dict[int, object] = {}
    notes_made |= state.reaches_made
    phase: Phase = "constructor"
    try:
        with Undo() as undo, ExitStack() as grad_mode:
            of_module = Made("constructor")
            with making_tensors(scenario.device, MODULE_SEED, of_module if notes_made else None):
                function = instantiate(scenario.target, scenario.params, scenario.device)
            phase = "harness"
            owner, captured = owner_of(function), captured_variables(function)
            undo.save_all(owner, captured)
            state.save(undo)
            restore_later = save_reused(scenario.calls[0].factory, undo)
            phase = "forward"
            grad_mode.enter_context(_grad_mode(scenario.inference))
            wrapped = wrap(function)
            for index, inputs in enumerate(scenario.calls):
                phase, made = "factory", Made("factory")
                if holds_large_copies():  # A compile leaves the last call's arguments in cycles.
                    gc.collect()
                with making_tensors(
                    scenario.device, INPUT_SEEDS + index, made if notes_made else None
                ):
                    args, kwargs = inputs.make()
                phase = "state"
                declared = state.declared and state.declared()
                phase = "harness"
                undo.save_tensors(declared)
                restore_later([args, kwargs])
                order = argument_names(function, len(args))
                reach = owner, captured, state, (of_module, made), undo
                arguments = Arguments(index, args, kwargs, order, *reach)
                summary = replace(seen.inputs, order=order) if index else arguments.summary()
                seen = replace(seen, inputs=summary)
                seed(CALL_SEEDS + index)
                twin = reference.calls[index] if reference else None
                recorder = CallRecorder(arguments, twin, allocated) if records else None
                with (
                    observer(arguments),
                    recorder.effects.listening() if recorder else nullcontext(),
                ):
                    phase = "forward"
                    result = _call(wrapped, arguments, scenario, under)
                    phase = "harness"
                    if recorder:
                        call = recorder.forward(result, may_recycle=scenario.cuda_graphs)
                        seen = replace(seen, calls=(*seen.calls, recorder.backward(call, under)))
                del args, kwargs, arguments, recorder, result  # Before the next are made.
    except Exception as error:
        raise_if_moved(error)
        if isinstance(error, BackwardError) and isinstance(error.__cause__, Exception):
            raise PlayError(error.__cause__, "backward", index, seen) from error.__cause__
        raise PlayError(error, phase, index, seen) from error
    return seen


def _call(function: Target, arguments: Arguments, scenario: Scenario, under: Under) -> object:
    if scenario.cuda_graphs:
        torch.compiler.cudagraph_mark_step_begin()
    with waiting_for(scenario.device), under():
        return function(*arguments.args, **arguments.kwargs)


@contextmanager
def _grad_mode(inference: bool) -> Iterator[None]:
    with torch.inference_mode(inference), torch.set_grad_enabled(not inference):
        yield

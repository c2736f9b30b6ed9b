"""`play`: the one loop that makes a scenario's calls."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal, cast

import torch

from harness._torch.devices import waiting_for
from harness._torch.isolation import seed
from harness.capture.backward import BackwardError, Under
from harness.capture.captured import captured_variables, owner_of
from harness.capture.restoring import Undo, save_reused
from harness.capture.state import Made
from harness.compare.memory import holds_large_copies
from harness.compare.snapshot import Call, passes_of
from harness.engine.arguments import Arguments
from harness.engine.call_recorder import CallRecorder, Memory, Notes, UnrepeatableInputsError
from harness.engine.scenario import (
    CALL_SEEDS,
    INPUT_SEEDS,
    MODULE_SEED,
    Given,
    Scenario,
    making_tensors,
)
from harness.engine.sequences import Feed
from harness.engine.target import Target, argument_names, instantiate
from harness.model.consensus import FindingError, Stop
from harness.model.errors import NotApplicableError
from harness.model.moved_names import raise_if_moved
from harness.model.raising import InternalError, UserCodeError, harness_code, internal_finding
from harness.runners.runner import InputSummary

Wrap = Callable[[Target], Target]
# Gets a call's arguments, and gives the context for that call and its backward pass.
Observer = Callable[[Arguments], AbstractContextManager[object]]
Phase = Literal["constructor", "factory", "state", "forward", "backward", "harness"]


# What the harness's own steps raise on purpose, for something that the case does.
_OF_THE_CASE = UnrepeatableInputsError, NotApplicableError, FindingError


@dataclass(frozen=True)
class Observation:
    """What the calls of one run were given, and what they left."""

    calls: tuple[Call, ...] = ()
    inputs: InputSummary = field(default_factory=InputSummary)

    @property
    def passes(self) -> list[Call]:
        return passes_of(self.calls)


class PlayError(UserCodeError):
    """A run raised. `done` has the calls before it."""

    def __init__(self, error: Exception, phase: Phase, call: int, done: Observation) -> None:
        super().__init__(error)
        self.phase, self.call, self.done = phase, call, done


def play(
    scenario: Scenario,
    wrap: Wrap,
    observer: Observer = lambda _: nullcontext(),
    reference: Observation | None = None,
    records: bool = True,
    under: Under = nullcontext,
    notes_made: bool = False,
    notes: Notes = lambda values: {},
) -> Observation:
    """Makes each call, and then restores the state that the calls reached.

    With a `reference`, each call begins from the same bytes as its twin there, except in what a
    sequence carries over. Without `records`, nothing is copied and the harness makes no backward
    pass, so only the observer learns anything. A mode that is given as `under` sees the case's own
    ops, and none of the harness's.
    """
    run = _Playing(scenario, observer, reference, records, under, notes_made, notes)
    try:
        with Undo() as undo, ExitStack() as contexts:
            run.make_calls(wrap, undo, contexts)
    except BackwardError as error:
        raise run.stopped(error.error, "backward", max(run.made - 1, 0)) from error.error
    except Exception as error:
        raise_if_moved(error)
        stop = run.stopped(error, run.phase, run.index)
        if run.phase == "harness" and not isinstance(error, _OF_THE_CASE):
            raise InternalError(internal_finding(error)) from error
        raise stop from error
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt):
            scenario.consensus.stop(error, run.phase, run.index)
        raise
    if other := scenario.consensus.stop(None, run.phase, run.index):
        raise run.stopped_from_outside(other)
    return run.seen


@dataclass
class _Playing:
    scenario: Scenario
    observer: Observer
    reference: Observation | None
    records: bool
    under: Under
    notes_made: bool
    notes: Notes
    seen: Observation = field(default_factory=Observation)
    phase: Phase = "constructor"
    index: int = 0
    made: int = 0  # The calls that have returned.
    _memory: Memory = field(default_factory=Memory)
    # Of the last call, while a sequence may still use them.
    _result: object = None
    _recorder: CallRecorder | None = None

    def stopped(self, error: Exception, phase: Phase, call: int) -> PlayError:
        other = self.scenario.consensus.stop(error, phase, call)
        return (
            self.stopped_from_outside(other) if other else PlayError(error, phase, call, self.seen)
        )

    def stopped_from_outside(self, stop: Stop) -> PlayError:
        # What this process has made of the call that raised is no evidence.
        done = replace(self.seen, calls=self.seen.calls[: stop.call])
        return PlayError(stop.error, cast(Phase, stop.phase), stop.call, done)

    def make_calls(self, wrap: Wrap, undo: Undo, contexts: ExitStack) -> None:
        scenario, state = self.scenario, self.scenario.state
        notes_made, of_module = self.notes_made or state.reaches_made, Made("constructor")
        with making_tensors(scenario.device, MODULE_SEED, of_module if notes_made else None):
            function = instantiate(scenario.target, scenario.params, scenario.device)
        self.phase = "harness"
        owner, captured = owner_of(function), captured_variables(function)
        undo.save_all(owner, captured)
        state.save(undo)
        restore_later = save_reused(scenario.calls[0].factory, scenario.calls[0].kwargs, undo)
        self.phase = "forward"
        contexts.enter_context(_grad_mode(scenario.inference))
        wrapped = wrap(function)
        feed = contexts.enter_context(closing(Feed(scenario)))
        made = Made("factory")
        while True:
            made = made if feed.is_in_sequence else Made("factory")
            if not (given := self._next_arguments(feed, made if notes_made else None)):
                break
            self.phase = "state"
            declared = state.declared and state.declared()
            self.phase = "harness"
            undo.save_tensors(declared)
            restore_later(given)
            order = argument_names(function, len(given[0]))
            args, kwargs = given
            reach = owner, captured, state, (of_module, made), undo
            self._call(
                wrapped, Arguments(self.index, args, kwargs, order, *reach), feed.is_in_sequence
            )
            del given, args, kwargs  # Before the next are made.
        if state.differentiates is None and scenario.last is None:
            state.differentiates = False
        if self.reference and scenario.last is None and self.made < len(self.reference.calls):
            raise UnrepeatableInputsError(f"The sequence ends after call {self.made} this time")

    def _next_arguments(self, feed: Feed, made: Made | None) -> Given | None:
        scenario = self.scenario
        is_cut = scenario.last is not None and self.made > scenario.last
        if feed.is_done or (is_cut and not (feed.is_in_sequence and scenario.state.differentiates)):
            return None
        self.phase, self.index = "factory", self.made
        # A compile leaves the last call's arguments in cycles. A sequence holds on to them anyway.
        if holds_large_copies() and not feed.is_in_sequence:
            gc.collect()
        with making_tensors(scenario.device, scenario.seed(INPUT_SEEDS, self.index), made):
            given = feed.advance(self.index, self._result, self._backward_of_sequence)
        self._result = self._recorder = None
        return None if is_cut else given

    def _call(self, function: Target, arguments: Arguments, is_in_sequence: bool) -> None:
        scenario, index, seen = self.scenario, self.index, self.seen
        summary = replace(seen.inputs, order=arguments.order) if index else arguments.summary()
        self.seen = replace(seen, inputs=replace(summary, calls=index + 1))
        seed(scenario.seed(CALL_SEEDS, index))
        if self.reference and index >= len(self.reference.calls):
            raise UnrepeatableInputsError(f"The sequence goes on after call {index} this time")
        twin = self.reference.calls[index] if self.reference else None
        recorder = None
        if self.records:
            recorder = CallRecorder(
                arguments, twin, self._memory, is_in_sequence, scenario.consensus, self.notes
            )
        with self.observer(arguments), recorder.effects.listening() if recorder else nullcontext():
            self.phase = "forward"
            if scenario.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            with waiting_for(scenario.device), _forward_pass(scenario), self.under():
                result = function(*arguments.args, **arguments.kwargs)
            self.phase, self.made = "harness", index + 1
            if recorder:
                call = recorder.forward(result, may_recycle=scenario.cuda_graphs)
                call = recorder.backward(call, self.under, scenario.no_backward)
                self.seen = replace(self.seen, calls=(*seen.calls, call))
        if is_in_sequence:
            self._result, self._recorder = result, recorder

    def _backward_of_sequence(self, backward: Callable[[], object]) -> object:
        """Makes a backward pass that the generator asks for, as part of the last call."""
        scenario, recorder = self.scenario, self._recorder
        try:
            gathering = recorder.gathering() if recorder else nullcontext()
            with gathering, waiting_for(scenario.device), self.under():
                result = backward()
        except Exception as error:
            if scenario.inference or scenario.no_backward:
                why = scenario.no_backward or "Inference mode has no backward pass"
                raise NotApplicableError(f"{why}, and the sequence makes one.") from None
            raise BackwardError(error) from error
        scenario.state.differentiates = True
        if recorder:
            *earlier, last = self.seen.calls
            with harness_code():
                self.seen = replace(self.seen, calls=(*earlier, recorder.with_gathered(last)))
        return result


@contextmanager
def _forward_pass(scenario: Scenario) -> Iterator[None]:
    with ExitStack() as stack:
        if scenario.autocast:
            stack.enter_context(torch.autocast(scenario.device, scenario.autocast))
        if scenario.no_backward:
            stack.enter_context(torch.no_grad())
        yield


@contextmanager
def _grad_mode(inference: bool) -> Iterator[None]:
    with torch.inference_mode(inference), torch.set_grad_enabled(not inference):
        yield

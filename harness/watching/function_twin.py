"""Runs a watched call's Python function again, and Dynamo's bytecode, and undoes what they do."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy
import torch

from harness._torch.compiler.frame_calls import call_with, closure_of, lost_variables
from harness._torch.compiler.input_uses import Use
from harness._torch.compiler.traced_code import TracedCode, draws_from_python
from harness._torch.generators import SavedGenerators
from harness._torch.ops.dispatching import EveryOp, is_in_backward
from harness._torch.substitutes import Substitutes, alias_of
from harness.capture.following import profiling
from harness.capture.holders import can_be_restored
from harness.capture.python_state import MOST_OBJECTS, PythonState, TooMuchStateError, shown
from harness.checkpoints.replaying import Replayer
from harness.compare.leaves import address, is_a
from harness.compare.snapshot import Call
from harness.model.raising import users_code
from harness.system.threads import OtherThreads, threads_running
from harness.watching.choosing import Choice
from harness.watching.graph_values import leaves
from harness.watching.outcomes import Left, Outcomes
from harness.watching.refusals import CannotCheckError
from harness.watching.this_thread import this_thread
from harness.watching.traced_path import PathGuard, TracedPath
from harness.watching.twin import Twin


def cannot(why: str) -> CannotCheckError:
    return CannotCheckError("tracing", why)


class FunctionTwin:
    """Make it when the graph has returned, and Dynamo's bytecode has not yet changed anything.

    The function gets the program's own objects, which are then restored. In the place of their
    tensors, torch gets those of the graph's twin.
    """

    def __init__(self, twin: Twin, choice: Choice, path: TracedPath) -> None:
        assert choice.frame
        self._twin, self._frame, self._path = twin, choice.frame, path
        self._named = dict(zip(choice.traced.uses, choice.args, strict=True))
        self._threads = OtherThreads()
        self._latest: Substitutes | None = None
        self._has_threads = threads_running(path.codes)
        self._refuse_if_unsafe(path.traced)
        frame = self._frame
        if (closure := closure_of(frame.bytecode, frame.code, frame.variables)) is None:
            raise cannot("its closure was not found")
        self._function = types.FunctionType(frame.code, frame.scope, closure=closure)
        self._bytecode = types.FunctionType(frame.bytecode, frame.bytecodes_scope, closure=closure)
        try:
            self.state = PythonState(
                {**frame.variables, frame.code.co_name: self._function},
                lambda code: code is frame.code or path.follows(code),
            )
            if frame.bytecodes_scope is not frame.scope:
                self.state.add_globals(frame.bytecode, frame.bytecodes_scope)
        except TooMuchStateError:
            raise cannot(f"it can reach over {MOST_OBJECTS:,} Python objects") from None
        objects = {key: each for key, (each, _) in self.state.objects.items()}
        self._tensors = {key: each for key, each in objects.items() if is_a(each, torch.Tensor)}
        self.arrays = [each for each in objects.values() if type(each) is numpy.ndarray]
        written = {address(x) for n, x in self._named.items() if twin.graph.uses[n] is not Use.READ}
        if written & set(map(address, self.arrays)):
            raise cannot("it may write to a NumPy array")
        self._outcomes = Outcomes(self.state, set(map(id, self._named.values())))

    def _refuse_if_unsafe(self, traced: TracedCode) -> None:
        frame = self._frame
        kinds = sorted(each.__name__ for each in traced.written if not can_be_restored(each))
        lost = sorted(lost_variables(frame.code, frame.variables))
        reasons = {
            "its graph breaks": not traced.is_whole,
            "it draws from Python's generator": draws_from_python(frame.bytecode),
            "it takes an iterator": traced.takes_iterator,
            f"it changes a {', '.join(kinds)}, which cannot be restored": kinds,
            "it changes Python objects while other threads run": traced.written
            and self._has_threads,
            f"Dynamo has let go of `{', '.join(lost)}`": lost,
            "it runs under a torch function mode": traced.default_devices is None,
            "it runs in a backward pass": is_in_backward(),
            "a profiler is on": sys.getprofile(),
        }
        if why := next((text for text, holds in reasons.items() if holds), ""):
            raise cannot(why)

    @property
    def may_have_made_it_raise(self) -> bool:
        """Whether torch has refused a call of the last run, and not for what an op was given."""
        return bool(self._latest and self._latest.is_in_torch) and not self._twin.has_op_raised

    def path_of(self, memory: int) -> str:
        """Returns the path of a tensor at that address; nothing if the function can't reach one."""
        keys = (key for key, each in self._tensors.items() if address(each) == memory)
        return next((shown(self.state.objects[key][1]) for key in keys), "")

    def forward(self, mode: EveryOp | Replayer) -> Call:
        twin = self._twin
        named = twin.new_arguments()
        given = dict(leaves(named))
        addresses = {path: address(each) for path, each in given.items()}
        guard = PathGuard(self._path, self.state, self._has_threads)
        pairs = ((x, named[name]) for name, x in self._named.items())
        paused = functools.partial(profiling, None)  # What torch does for an op is not followed.
        substitutes = self._latest = self._substitutes(list(pairs), paused)
        with (
            self._restoring() as changes,
            self._as_called(substitutes, twin.under(mode, named, writes_only_own=True)),
            guard.following(self._frame.code),
        ):
            result = call_with(self._function, self._frame.variables)
        left = Left(result, changes, substitutes)
        if isinstance(mode, Replayer):
            self._outcomes.widen(left)
            twin.loans.note_writes()
        call, values = twin.record(given, addresses, self._outcomes.values(left), of_twin=True)
        return replace(call, **mode.notes(values)) if isinstance(mode, Replayer) else call

    def compiled(
        self, results: Sequence[object], addresses: Mapping[str, int]
    ) -> tuple[Call, bool]:
        """Returns what Dynamo's bytecode makes of the graph's results.

        With it comes whether that changes something that `forward` has not yet recorded.
        """

        def answer(args: Sequence[object]) -> object:
            pairs = zip(args, self._frame.args, strict=True)
            if any(x is not y and _differs(x, y, self._tensors) for x, y in pairs):
                raise cannot("its arguments were changed during the call")
            return aliases

        aliases = type(results)(  # type: ignore[call-arg]
            alias_of(x) if isinstance(x, torch.Tensor) and id(x) not in self._tensors else x
            for x in results
        )
        substitutes = self._substitutes([])
        this_thread.answer = answer
        try:
            with self._restoring() as changes, self._as_called(substitutes, nullcontext()):
                result = call_with(self._bytecode, self._frame.variables)
        finally:
            this_thread.answer = None
        is_wider = self._outcomes.widen(left := Left(result, changes, substitutes))
        given, values = dict(leaves(self._named)), self._outcomes.values(left)
        return self._twin.record(given, addresses, values, of_twin=False)[0], is_wider

    def _substitutes(self, pairs: Sequence[tuple[Any, Any]], *around: Any) -> Substitutes:
        tensors = [each for each in pairs if isinstance(each[0], torch.Tensor)]
        refuse: Callable[[], None] = functools.partial(_raise, "it makes a backward pass")
        return Substitutes(tensors, self._tensors, refuse, *around)

    @contextmanager
    def _as_called(
        self, substitutes: Substitutes, mode: AbstractContextManager[object]
    ) -> Iterator[None]:
        devices = self._path.traced.default_devices or ()
        with self._twin.call_state.entered(), mode, substitutes.above(devices), users_code():
            yield

    @contextmanager
    def _restoring(self) -> Iterator[dict[Any, Any]]:
        """Gives a dict, which afterwards has the changes that were undone."""
        changes: dict[Any, Any] = {}
        generators = SavedGenerators.now()
        try:
            yield changes
        finally:
            changes |= self.state.changes()
            has_drawn = not generators.are_of_python_now()
            is_shared = self._has_threads and self._threads.have_run()
            if not is_shared:
                self.state.restore(changes)
                if has_drawn:
                    generators.restore_those_of_python()
        if is_shared and (changes or has_drawn):
            raise cannot("other threads may have changed what it reaches")
        if has_drawn:
            raise cannot("it draws from Python's or NumPy's generator")


def _raise(why: str) -> None:
    raise cannot(why)


def _differs(new: object, old: object, known: Mapping[int, object]) -> bool:
    """The bytecode makes a new tensor of each float or array, at each call."""
    if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor)):
        return isinstance(new, int | float) and new != old
    return id(new) in known or (not new.dim() and not new.isnan() and bool(new != old))

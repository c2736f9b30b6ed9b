"""Finds a case's state by what an eager run touches: storages, and the variables of functions."""

import types
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, EveryOp, tensors_in
from harness._torch.ops.interception import without_modes
from harness._torch.ops.library import Op
from harness._torch.tensors import fill_with_zeros
from harness.capture.captured import Variable, variables_of_frame
from harness.capture.following import NO_STATE, WatchedVariable, profiling, users_line
from harness.capture.kernel_side_effects import KernelSideEffects, Storage
from harness.capture.restoring import Undo
from harness.capture.state import Sighting, State
from harness.compare.leaves import as_tensor, is_a
from harness.engine.arguments import Arguments
from harness.model.raising import harness_code
from harness.system.origins import Origin, origin_of_file


class StateFinder:
    """Watches one run. Pass it to `play` as the observer, and its `watching` as `under`."""

    def __init__(self, state: State, finds_side_effects: bool = True) -> None:
        self.state, self.side_effects = (
            state,
            KernelSideEffects(state) if finds_side_effects else None,
        )
        # The ops whose kernels change Python values at each call, and whether they add to a log.
        self.changing_ops: dict[Op, bool] = {}
        self.has_late_state = False  # What one call allocated, a later one has used.
        self._kernels: list[Op] = []  # Those that are running.
        self._entered: dict[types.CodeType, list[Variable]] = {}
        self._defined_in_run: set[types.CodeType] = set()
        self._watched: dict[Hashable, WatchedVariable] = {}
        self._born: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self._sightings: weakref.WeakKeyDictionary[Storage, Sighting] = weakref.WeakKeyDictionary()
        self._late: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._known: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._made: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._captured: set[Hashable] = set()
        self._undo, self._call = Undo(), 0

    @contextmanager
    def __call__(self, arguments: Arguments) -> Iterator[None]:
        self._undo, self._call = arguments.undo, arguments.index
        if not arguments.index:  # These were saved when the run began.
            self._captured = {*(each.key for each in arguments.captured), *self.state.variables}
        self._known.update(_storages(arguments.values()))
        self._made = weakref.WeakSet(
            t.untyped_storage() for m in arguments.made for _, t in m.alive()
        )
        try:
            yield
        finally:
            self._settle_variables()
        named = arguments.values()
        named |= arguments.hidden(named)
        self._known.update(_storages(named))
        if self.side_effects:
            self.side_effects.end_call(
                named | {x.name: x.tensor() for x in self._sightings.values()}
            )

    @contextmanager
    def watching(self) -> Iterator[None]:
        with EveryOp(self._dispatch, self._fill), profiling(self._profile):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        with without_modes(), profiling(None):
            yield

    @contextmanager
    def in_kernel(self, op: Op, arguments: Mapping[str, object]) -> Iterator[None]:
        """Watches a kernel that the harness runs itself, past the dispatcher."""
        self._known.update(_storages(arguments))
        with self._running(op), self.watching():
            yield

    @contextmanager
    def _running(self, op: Op) -> Iterator[None]:
        self._kernels.append(op)
        try:
            yield
        finally:
            self._kernels.pop()

    def finish(self) -> None:
        """Takes the storages that have outlived the run, and have no other name, as state."""
        for storage, sighting in list(self._sightings.items()):
            tensor = sighting.tensor()
            if tensor is not None and storage not in self._known:
                name = sighting.name
                while name in self.state.tensors:
                    name += "'"
                self.state.tensors[name] = tensor
        self.has_late_state = any(each not in self._known for each in self._late)

    def undo_python_values(self, also_set_up: bool) -> None:
        """Puts back what kernels change at each call. A one-time set-up may not bear undoing."""
        for key, each in reversed(self._watched.items()):
            if key in self.state.of_kernels and (also_set_up or each.changes):
                each.restore()

    def _fill(self, tensor: torch.Tensor) -> None:
        self.state.allocates = True
        fill_with_zeros(tensor)

    def _dispatch(self, call: Dispatched) -> Any:
        with profiling(None):  # The harness's own frames are many, and of no interest.
            return self._see(call)

    def _see(self, call: Dispatched) -> Any:
        tensors = call.tensors
        for tensor in tensors:
            if call.facts.name == "lift_fresh":
                self._born[tensor.untyped_storage()] = self._call
            self._touch(tensor)

        def run() -> Any:
            if not call.facts.is_kernel:
                return call.run(call.args, call.kwargs)
            with self._running(call.op), profiling(self._profile):
                return call.run(call.args, call.kwargs)

        result = self.side_effects.see(call, run) if self.side_effects else run()
        given = {id(each.untyped_storage()) for each in tensors}
        for storage in (each.untyped_storage() for each in tensors_in(result)):
            if id(storage) not in given and storage not in self._sightings:
                self._born.setdefault(storage, self._call)
        return result

    def _touch(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._known or storage in self._sightings:
            return
        if storage in self._born:
            if self._born[storage] < self._call:
                self._late.add(storage)
        elif storage in self._made:
            self.state.reaches_made = True
        else:
            self._sightings[storage] = Sighting.of(tensor, users_line())
            self._undo.save_bytes(tensor)

    def _profile(self, frame: types.FrameType, event: str, _: object) -> None:
        # As for a case's helpers, following installed packages would lead through their registries.
        if event != "call" or origin_of_file(frame.f_code.co_filename) is not Origin.USER:
            return
        code = frame.f_code
        if code not in self._entered:
            self._defined_in_run.update(x for x in code.co_consts if isinstance(x, types.CodeType))
            is_module = code.co_name == "<module>"
            found = () if is_module else variables_of_frame(frame, code not in self._defined_in_run)
            self._entered[code] = [x for x in found if not is_a(x.get(), NO_STATE)]
        with harness_code():
            for variable in self._entered[code]:
                self._add(variable)

    def _add(self, variable: Variable) -> None:
        key, state = variable.key, self.state
        if key in self._captured:
            return
        with without_modes():
            if key not in self._watched:
                self._watched[key] = WatchedVariable.of(variable)
                self._undo.save_tensors(variable.get())
            self._watched[key].meet_again()
        if key in state.variables:
            return
        if self._kernels:
            state.of_kernels.setdefault(key, variable)
            self._watched[key].ops.add(self._kernels[0])
        else:
            state.variables[key] = variable
            state.of_kernels.pop(key, None)
            self._undo.callback(self._watched[key].restore)

    def _settle_variables(self) -> None:
        """Looks at what kernels have done to their variables in the call that has just ended."""
        for key, each in self._watched.items():
            was, (now, paths) = each.contents, each.changed()
            each.contents = now
            if not self._call:
                each.undo_to_second_call = WatchedVariable.of(each.variable).undo
            if not paths or key in self.state.variables:
                continue
            values = (side.get(path) for path in paths for side in (now, was))
            has_tensors = any(as_tensor(value) is not None for value in values)
            # A cache that a kernel allocates must not come to the next run with eager's writes.
            if has_tensors and key not in self.state.restored_whole:
                self.state.restored_whole.add(key)
                self._undo.callback(each.restore)
            # The second call is like the first, so set-up and memos are done by then.
            if self._call == 1:
                each.changes, grows = True, len(now) > len(was)
                self.changing_ops |= {
                    op: grows or self.changing_ops.get(op, False) for op in each.ops
                }


def _storages(values: Mapping[str, object]) -> list[Storage]:
    return [t.untyped_storage() for t in map(as_tensor, values.values()) if t is not None]

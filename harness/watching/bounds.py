"""Keeps an eager twin from leaving a trace: finds the state that it reaches, and its effects."""

import functools
import io
import os
import queue
import random
import socket
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import NonCallableMock  # noqa: TID251

import numpy
import torch

from harness._torch.distributed import peers
from harness._torch.isolation import generator_states
from harness._torch.ops.dispatching import Dispatched, EveryOp, tensors_in
from harness._torch.ops.interception import Args, Kwargs, without_modes
from harness._torch.ops.library import Op, coordinates, has_registered_effect
from harness._torch.pytree import tree_leaves
from harness._torch.tensors import fill_with_zeros, is_plain, storage_bytes
from harness.capture.captured import variables_of_frame
from harness.capture.following import NO_STATE, WatchedVariable, profiling, users_line
from harness.capture.kernel_side_effects import KernelSideEffects, Storage
from harness.capture.restoring import Undo
from harness.capture.state import Sighting, State
from harness.checkpoints.replaying import Around, run_as_it_is
from harness.compare.leaves import as_tensor, is_a
from harness.compare.memory import copy_into, equal, kept
from harness.engine.effect_log import words_of
from harness.graphs.canonical import display_op_name
from harness.model.raising import harness_code
from harness.system.origins import Origin, origin_of_file

_WRITES = ("write", "writelines", "send", "sendall", "sendto")
# Using one of these changes it for good.
_USED_UP = Iterator, queue.Queue, queue.SimpleQueue, NonCallableMock


class CannotCheckError(BaseException):
    """Ends a twin's run. No `except` of a kernel stops it. The message follows "since"."""

    def __init__(self, code: str, why: str) -> None:
        super().__init__(why)
        self.code = code


class TwinBounds:
    """What the twins of one call reach besides their arguments."""

    def __init__(
        self, follows_python: bool, spend: Callable[[int], None], see: Callable[[Dispatched], None]
    ) -> None:
        """`spend` is told the bytes of each piece of state, and `see` of each call of a kernel."""
        self.state = State()
        self.kernels: list[tuple[Op, str]] = []  # In order, each with its strings and integers.
        self.draws = False
        self.generators: Mapping[str, int] = {}  # As the last forward pass has left them.
        self._follows_python, self._spend, self._see = follows_python, spend, see
        self._side_effects = KernelSideEffects(self.state)
        self._own: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._inner: Around = run_as_it_is
        self._found: weakref.WeakKeyDictionary[Storage, tuple[Sighting, torch.Tensor]]
        self._found = weakref.WeakKeyDictionary()
        self._generators: dict[object, Callable[[], object]] = {}  # What rewinds each.
        self._variables: dict[Hashable, WatchedVariable] = {}
        self._entered: set[types.CodeType] = set()
        self._depth = self._imports = 0

    @contextmanager
    def finding(self, own: Iterable[torch.Tensor], inner: Around) -> Iterator[None]:
        """Watches a run that may reach new state. `own` are the twins, and `inner` makes calls."""
        self._inner, self.kernels = inner, []
        self._own.update(each.untyped_storage() for each in own)
        if self._follows_python and not (sys.getprofile() is None or callable(sys.getprofile())):
            raise CannotCheckError("twin", "a profiler is running")
        try:
            with EveryOp(self._dispatch, self._fill), self._following(True):
                yield
        finally:
            self._inner = run_as_it_is

    def add_constant(self, tensor: torch.Tensor) -> None:
        """Takes a tensor that the graph itself holds. Call it before the program's own call."""
        if isinstance(tensor, torch.nn.Parameter):
            self._own.add(tensor.untyped_storage())
        elif is_plain(tensor):
            self._touch(tensor)

    def tensors(self) -> dict[str, torch.Tensor]:
        named: dict[str, torch.Tensor] = {}
        for sighting, _ in list(self._found.values()):
            if (tensor := sighting.tensor()) is not None:
                name = sighting.name
                while name in named:
                    name += "'"
                named[name] = tensor
        return named

    def made_tensors(self) -> dict[str, torch.Tensor]:
        """Returns the tensors that kernels have put in their variables since before the call."""
        made: dict[str, torch.Tensor] = {}
        for each in self._variables.values():
            now, paths = each.changed()
            tensors = {
                each.variable.name + path: as_tensor(now.get(path)) for path in sorted(paths)
            }
            made |= {path: tensor for path, tensor in tensors.items() if tensor is not None}
        return made

    def conclude(self, values: Mapping[str, object]) -> None:
        """Fills in `state`, while the results of the run are still held."""
        self._side_effects.end_call(values)
        self.generators = generator_states()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Sets the known state to what it was before the call, and on exit to what it is now."""
        with Undo() as undo:
            for each in self._variables.values():
                undo.push(WatchedVariable.of(each.variable).undo)
            undo.save_tensors(list(self.tensors().values()))
            for rewind in filter(None, map(_rewinder, self._generators)):
                undo.callback(rewind)
            self._rewind(self._found)
            known = set(map(id, self._found))
            try:
                yield
            finally:  # What this run has found is as it was found.
                self._rewind([each for each in self._found if id(each) not in known])

    def _rewind(self, storages: Iterable[Storage]) -> None:
        for rewind in self._generators.values():
            rewind()
        for sighting, start in [self._found[each] for each in storages]:
            if (tensor := sighting.tensor()) is not None:
                memory = storage_bytes(tensor)[: len(start)]
                if len(memory) == len(start) and not equal(memory, start):
                    copy_into(memory, start)

    def undo_python_values(self, run_again: Callable[[], object] | None) -> None:
        """Puts back what a first run has changed. A one-time set-up may not bear that, and stays.

        What changes in a second run too is no set-up. Nor may one stay that holds a twin's tensors,
        or that may have drawn numbers which the program's own call would then not draw.
        """
        changed, run_again = {}, None if self.draws else run_again
        for each in self._variables.values():
            now, paths = each.changed()
            if any(
                as_tensor(x.get(path)) is not None for path in paths for x in (now, each.contents)
            ):
                run_again = None
            if paths:
                changed[each.variable.key], each.contents = each, now
        try:
            if changed and run_again:
                with self.rewound():
                    run_again()
                    changed = {key: each for key, each in changed.items() if each.changed()[1]}
        finally:
            for each in reversed(changed.values()):
                each.restore()
            for key, each in self._variables.items():
                self._variables[key] = WatchedVariable.of(each.variable)

    @property
    def has_found_state(self) -> bool:
        changed = any(each.changed()[1] for each in self._variables.values())
        return bool(self.tensors()) or changed

    def _fill(self, tensor: torch.Tensor) -> None:
        self.state.allocates = True
        fill_with_zeros(tensor)

    def _following(self, is_on: bool) -> Any:
        return (
            profiling(self._profile if is_on else None) if self._follows_python else nullcontext()
        )

    def _dispatch(self, call: Dispatched) -> Any:
        if call.facts.name == "lift_fresh":
            self._own.update(each.untyped_storage() for each in call.tensors)
        if call.facts.is_view and not self._depth:
            return call.run(call.args, call.kwargs)
        with self._following(False):
            for tensor in call.tensors:
                self._touch(tensor)
            if call.facts.is_kernel and not self._depth:
                self.kernels.append((call.op, words_of(call.args, call.kwargs)))
                self._see(call)
            return self._run(call)

    def _run(self, call: Dispatched) -> Any:
        def run(args: Args, kwargs: Kwargs) -> Any:  # It is not called for a recorded call.
            for each in tree_leaves([args, kwargs]):
                self._keep_if_generator(each)
            before = generator_states()
            self._depth += call.facts.is_kernel
            try:
                with self._following(call.facts.is_kernel):
                    return call.run(args, kwargs)
            finally:
                self._depth -= call.facts.is_kernel
                self.draws |= generator_states() != before

        may_draw = call.facts.is_random or call.facts.is_kernel
        make = functools.partial(self._inner, replace(call, run=run) if may_draw else call)
        result = self._side_effects.see(call, make) if self._follows_python else make()
        made = (each.untyped_storage() for each in tensors_in(result))
        self._own.update(each for each in made if each not in self._found)
        return result

    def _touch(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._own and storage not in self._found:
            self._spend(storage.nbytes())
            self._found[storage] = Sighting.of(tensor, users_line()), kept(storage_bytes(tensor))

    def _profile(self, frame: types.FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load" and event in ("call", "return"):
            self._imports += 1 if event == "call" else -1  # What an import does must stay done.
        if self._imports:
            return
        refuse_output(frame, event, called)
        origin = origin_of_file(code.co_filename)
        is_graph = code.co_filename.startswith("<eval_with_key")
        if event == "call" and origin.is_under_test and not (is_graph or code in self._entered):
            self._entered.add(code)
            with without_modes(), harness_code():
                self._add_variables(frame)

    def _add_variables(self, frame: types.FrameType) -> None:
        for variable in variables_of_frame(frame, has_closure=True):
            if variable.key not in self._variables and not is_a(variable.get(), NO_STATE):
                watched = self._variables[variable.key] = WatchedVariable.of(variable)
                for value in watched.contents.values():
                    if isinstance(value, _USED_UP):
                        what = f"`{variable.name}`, whose {type(value).__name__} cannot be restored"
                        raise CannotCheckError("unsafe", f"a kernel uses {what}")
                    self._keep_if_generator(value)
                    if (tensor := as_tensor(value)) is not None and tensor.numel():
                        self._touch(tensor)

    def _keep_if_generator(self, value: object) -> None:
        if rewind := _rewinder(value):
            self._generators.setdefault(value, rewind)


def _rewinder(value: Any) -> Callable[[], object] | None:
    """Returns a function that puts a random generator back as it is now; None for all else."""
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        generator: Any = value
        return functools.partial(generator.set_state, generator.get_state())
    if isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    is_pythons = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return functools.partial(value.setstate, value.getstate()) if is_pythons else None


def refuse_effects(call: Dispatched) -> None:
    name = display_op_name(call.op.name())
    if coordinates(call.op) and peers.world_size() != 1:
        raise CannotCheckError("unsafe", f"it calls {name}, which other ranks would not repeat")
    if call.facts.name == "_print" or (call.facts.is_kernel and has_registered_effect(call.op)):
        raise CannotCheckError("unsafe", f"it calls {name}, which has an ordered effect")


def refuse_output(frame: types.FrameType, event: str, called: Any) -> None:
    """A profile function, which stops a kernel just before it prints or writes."""
    is_output = event == "c_call" and _is_output(called)
    if is_output and origin_of_file(frame.f_code.co_filename) not in (Origin.TORCH, Origin.HARNESS):
        raise CannotCheckError("unsafe", "a kernel prints, or writes to a file or a socket")


def _is_output(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    is_stream = isinstance(owner, io.IOBase | socket.socket) and function.__name__ in _WRITES
    return is_stream or function is print or function is os.write

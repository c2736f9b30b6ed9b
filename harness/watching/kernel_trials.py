"""What is done with a watched program's kernels in a confined process."""

import os
import queue
import random
import sys
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any
from unittest.mock import NonCallableMock  # noqa: TID251

import numpy
import torch

from harness._torch.generators import generator_states
from harness._torch.ops.dispatching import Dispatched, EveryOp, tensors_in
from harness._torch.ops.interception import without_modes
from harness._torch.ops.library import has_registered_effect, reaches_out
from harness.capture.captured import variables_of_frame
from harness.capture.following import NO_STATE, WatchedVariable, profiling
from harness.capture.frozen_args import Tensors
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts.examining import examine
from harness.compare.leaves import as_tensor, is_a
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError, harness_code, users_code
from harness.system.origins import origin_of_file

# Using one of these changes it, though no variable shows that.
_CHANGING = (
    *(Iterator, queue.Queue, queue.SimpleQueue, NonCallableMock),
    *(torch.Generator, numpy.random.RandomState, numpy.random.Generator, random.Random),
)


def contract_of(call: FrozenCall) -> Outcome:
    try:
        with torch.compiler.set_stance("force_eager"):
            return Outcome(examine(call))
    except UserCodeError as error:
        return Outcome.refused(f"in a process of its own it raises {error}")


def result_of(call: FrozenCall) -> Outcome[tuple[Any, Tensors]]:
    """Makes the call. Its value is the result, and the arguments that the schema says it writes."""
    tensors = call.tensors()
    args, kwargs = call.bind(tensors)
    try:
        with torch.no_grad(), users_code():
            result = call.op(*args, **kwargs)
    except UserCodeError as error:
        return Outcome.refused(error)
    return Outcome(value=(result, {path: tensors[path] for path in call.mutated}))


def is_pure(call: FrozenCall) -> Outcome[bool]:
    """Makes the call. Its value is whether the kernel has used nothing but its arguments."""
    tensors = call.tensors()
    args, kwargs = call.bind(tensors)
    reach, before = _Reach(tensors), (generator_states(), _printed())
    try:
        with torch.compiler.set_stance("force_eager"), torch.no_grad(), EveryOp(reach.around):  # noqa: SIM117
            with profiling(reach.profile), users_code():
                call.op(*args, **kwargs)
    except UserCodeError:
        return Outcome(value=False)
    has_effect = has_registered_effect(call.overload) or before != (generator_states(), _printed())
    return Outcome(value=not (has_effect or reach.has_found_state()))


def _printed() -> int:
    """Both streams of such a process go to one file."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    return os.fstat(2).st_size


class _Reach:
    """Follows a kernel to the tensors and the variables that it uses."""

    def __init__(self, arguments: Tensors) -> None:
        self._own = weakref.WeakSet(each.untyped_storage() for each in arguments.values())
        self._variables: dict[Hashable, WatchedVariable] = {}
        self._entered: set[types.CodeType] = set()
        self._imports, self._has_state = 0, False

    def has_found_state(self) -> bool:
        return self._has_state or any(each.changed()[1] for each in self._variables.values())

    def around(self, call: Dispatched) -> Any:
        is_foreign = any(each.untyped_storage() not in self._own for each in call.tensors)
        self._has_state |= is_foreign and call.facts.name != "lift_fresh" and not self._imports
        result = call.run(call.args, call.kwargs)
        self._own.update(each.untyped_storage() for each in tensors_in(result))
        return result

    def profile(self, frame: types.FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load" and event in ("call", "return"):
            self._imports += 1 if event == "call" else -1
        if self._imports or event != "call" or code in self._entered:
            return
        self._entered.add(code)
        with without_modes(), harness_code():
            self._has_state |= reaches_out(code)
            if origin_of_file(code.co_filename).is_under_test:
                self._add_variables(frame)

    def _add_variables(self, frame: types.FrameType) -> None:
        for variable in variables_of_frame(frame, has_closure=True):
            if variable.key not in self._variables and not is_a(variable.get(), NO_STATE):
                watched = self._variables[variable.key] = WatchedVariable.of(variable)
                values = watched.contents.values()
                self._has_state |= any(
                    is_a(x, _CHANGING) or as_tensor(x) is not None for x in values
                )

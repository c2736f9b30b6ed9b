"""Calls a case's function on fresh inputs, and records what each call does."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from harness._torch.devices import running_on
from harness._torch.isolation import seed
from harness._torch.tensors import FillEmpty, is_marked_dynamic, storage_bytes
from harness.api.inputs import Inputs
from harness.api.options import Spec
from harness.compare.leaves import as_tensor, walk
from harness.compare.memory import copy_into, equal, holds_large_copies, slabs
from harness.compare.snapshot import AS_PASSED, Call, Snapshot, whole_elements
from harness.compare.values import has_arithmetic
from harness.engine.backward import Backward, ForwardOnlyError
from harness.engine.captured import Variable, captured_variables, owner_of
from harness.engine.restoring import preserved
from harness.engine.target import Target, argument_names, instantiate
from harness.model.modes import Mode

_Wrap = Callable[[Target], Target]

# Apart, so that a `randn` in the function does not repeat one of its inputs.
MODULE_SEED, INPUT_SEEDS, CALL_SEEDS = 0, 1000, 2000


class UnrepeatableInputsError(Exception):
    """The factory made other arguments than it did for eager."""


def plan(spec: Spec, mode: Mode) -> list[Inputs]:
    """The calls of one cell. Some bugs show only on a second call, or at a new size."""
    sizes = spec.inputs if mode.dynamic else spec.inputs[:1]
    if spec.records_cuda_graphs(mode):  # One call warms up, one records, and two replay.
        return [inputs for inputs in sizes for _ in range(4)]
    return [spec.inputs[0], *sizes]


def compile_options(spec: Spec, mode: Mode, first: Call) -> dict[str, Any]:
    # `dynamic=True` would make every size symbolic, and so drown the one that is marked.
    dynamic = None if mode.dynamic and first.is_marked_dynamic else mode.dynamic
    backend = spec.backend or mode.backend
    return {"backend": backend, "dynamic": dynamic, "fullgraph": not spec.graph_breaks}


@dataclass
class Arguments:
    """What one call can reach."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    named: dict[str, object]  # With `self` for a module.
    captured: list[Variable]

    def values(self) -> dict[str, object]:
        found: dict[str, object] = {}
        for name, root in self.named.items():
            # "output" is how messages and tolerances name the result.
            found.update(walk(root, "output (the argument)" if name == "output" else name))
        taken = Counter([*self.named, "output"])
        for variable in self.captured:
            name = variable.name + "'" * taken[variable.name]
            taken[variable.name] += 1
            inside = walk(variable.get(), name)
            found.update((path, item) for path, item in inside if as_tensor(item) is not None)
        return found


@dataclass
class Program:
    """One run of a case, eager or compiled: a function and the calls made to it so far."""

    function: Target
    callable: Target
    captured: list[Variable]
    restore_later: Callable[[object], None]
    device: str
    has_cuda_graphs: bool
    argument_order: list[str] = field(default_factory=list)
    in_backward: bool = False  # Stays set if the backward pass raises.
    # What earlier calls allocated and left behind, by address. Holding it keeps addresses apart.
    _made: dict[int, object] = field(default_factory=dict)

    def arguments(self, inputs: Inputs, index: int) -> Arguments:
        if holds_large_copies():  # A compile leaves the last call's arguments in cycles.
            gc.collect()
        seed(INPUT_SEEDS + index)
        with running_on(self.device), FillEmpty(fill_with_pattern):
            args, kwargs = inputs.make()
        self.restore_later([args, kwargs])
        self.argument_order = argument_names(self.function, len(args))
        named = {**dict(zip(self.argument_order, args, strict=False)), **kwargs}
        if (owner := owner_of(self.function)) is not None:
            named["self"] = owner
        return Arguments(args, kwargs, named, self.captured)

    def invoke(self, arguments: Arguments, index: int) -> object:
        seed(CALL_SEEDS + index)
        if self.has_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with running_on(self.device):
            return self.callable(*arguments.args, **arguments.kwargs)

    def observe(self, arguments: Arguments, index: int, eager: Call | None = None) -> Call:
        """Makes one call and its backward pass. Given `eager`, it begins from the same bytes."""
        values, start = arguments.values(), eager.before if eager else None
        is_marked = any(map(is_marked_dynamic, values.values()))
        backward = Backward(values)
        # State that an earlier call allocated is each side's own result, laid out as it likes.
        given = {path: value for path, value in values.items() if address(value) not in self._made}
        if start is not None:
            _impose(start, values)
        before = start or Snapshot.of(given.items())
        aliases = {
            path: tensor.data
            for path, value in given.items()
            if (tensor := as_tensor(value)) is not None
        }
        outputs = dict(walk(self.invoke(arguments, index), "output"))
        state = arguments.values()
        for path, alias in aliases.items():
            # The name now means other memory, but the caller may still hold the old.
            if isinstance(given[path], torch.Tensor) and address(state.get(path)) != address(alias):
                state[path + AS_PASSED] = alias
        after = Snapshot.of([*state.items(), *outputs.items()])

        callers = {address(alias) for alias in aliases.values()}
        in_place = {path for path, value in state.items() if address(value) in callers}
        earlier = set(self._made) - {address(value) for value in state.values()}
        if self.has_cuda_graphs:  # They reuse the last call's results by design.
            earlier.clear()
        recycled = {path for path, value in outputs.items() if address(value) in earlier}
        for value in (*outputs.values(), *state.values()):
            if address(value) and address(value) not in callers:
                self._made[address(value)] = value
        call = Call(before, after, set(outputs), in_place, recycled, is_marked)
        if backward.leaves and torch.is_inference_mode_enabled():
            call.remark = "Under inference mode only the forward pass is checked."
        elif backward.leaves and (eager is None or eager.backward):
            try:
                self._go_backward(call, backward, outputs, state)
            except ForwardOnlyError as error:
                if eager:
                    raise error.__cause__ or error from None
                call.remark = f"No gradient was compared, since eager has none: {error}"
            self.in_backward = False
        return call

    def _go_backward(
        self, call: Call, backward: Backward, outputs: dict[str, object], state: dict[str, object]
    ) -> None:
        self.in_backward = True
        roots = backward.roots(outputs, state)
        gradients = {
            inner: item
            for path, gradient in backward.run(roots).items()
            for inner, item in walk(gradient, path)
        }
        after = Snapshot.of({**state, **outputs, **gradients}.items())
        call.backward, call.roots = Call(Snapshot(), after, set(gradients), set(), set()), [*roots]


def address(value: object) -> int:
    """Where the storage behind a tensor starts; 0 if there is none."""
    if isinstance(value, numpy.ndarray):
        return value.ctypes.data  # `as_tensor` may make a copy, whose address is soon reused.
    tensor = as_tensor(value)
    return 0 if tensor is None else tensor.untyped_storage().data_ptr()


@contextmanager
def running(target: Target, spec: Spec, mode: Mode, wrap: _Wrap) -> Iterator[Program]:
    seed(MODULE_SEED)
    with running_on(spec.device), FillEmpty(fill_with_pattern):
        function = instantiate(target, spec.params, spec.device)
    captured = captured_variables(function)
    with preserved(owner_of(function), captured, spec.inputs[0].factory) as cover, _grad_mode(mode):
        yield Program(
            function, wrap(function), captured, cover, spec.device, spec.records_cuda_graphs(mode)
        )


@contextmanager
def running_eager(
    target: Target, spec: Spec, mode: Mode, wrap: _Wrap = lambda plain: plain
) -> Iterator[Program]:
    # A case that is already decorated with torch.compile would otherwise be its own reference.
    with torch.compiler.set_stance("force_eager"), running(target, spec, mode, wrap) as program:
        yield program


@contextmanager
def _grad_mode(mode: Mode) -> Iterator[None]:
    with torch.inference_mode(mode.inference), torch.set_grad_enabled(not mode.inference):
        yield


def fill_with_pattern(tensor: torch.Tensor) -> None:
    """Varied and finite: zeros hide a misplaced read, and NaN hides a misplaced `add_`."""
    memory = storage_bytes(tensor)
    if has_arithmetic(tensor.dtype):
        memory = whole_elements(memory, tensor.dtype)
    for (part,) in slabs(memory):
        places = torch.arange(part.start, min(part.stop, len(memory)), device=memory.device)
        values = places % 61 + 1
        memory[part] = (values % 2 if tensor.dtype == torch.bool else values).to(memory.dtype)


def _impose(start: Snapshot, passed: Mapping[str, Any]) -> None:
    """Covers what no seed does, such as a generator of the factory's own."""
    for path, view in start.views.items():
        tensor = as_tensor(passed.get(path))
        if tensor is None:
            raise UnrepeatableInputsError(f"`{path}` was a tensor for eager, and now is not")
        memory, wanted = storage_bytes(tensor), start.storage(view)
        layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
        if layout != (view.dtype, view.shape, view.strides, view.offset):
            raise UnrepeatableInputsError(
                f"`{path}` has another shape, layout or dtype than before"
            )
        size = min(len(memory), len(wanted))
        if not equal(memory[:size], wanted[:size]):
            copy_into(memory[:size], wanted[:size])

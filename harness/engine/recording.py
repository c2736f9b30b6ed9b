"""Records what one call is given, and what it and its backward pass leave."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness._torch.tensors import is_marked_dynamic, storage_bytes
from harness.compare.leaves import address, as_tensor, walk
from harness.compare.memory import copy_into, equal
from harness.compare.snapshot import AS_PASSED, Call, Snapshot
from harness.engine.backward import Backward, ForwardOnlyError
from harness.engine.captured import Variable
from harness.runners.runner import InputSummary


class UnrepeatableInputsError(Exception):
    """The factory made other arguments than it did for eager."""


@dataclass(frozen=True)
class Arguments:
    """What one call can reach."""

    index: int  # Of the call.
    args: tuple[object, ...]
    kwargs: dict[str, object]
    order: Sequence[str]
    owner: object | None  # What the function calls `self`.
    captured: list[Variable]

    @property
    def named(self) -> dict[str, object]:
        owner = {} if self.owner is None else {"self": self.owner}
        return {**dict(zip(self.order, self.args, strict=False)), **self.kwargs, **owner}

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

    def summary(self) -> InputSummary:
        values = self.values()
        modules = tuple(f"{p}." for p, each in values.items() if isinstance(each, torch.nn.Module))
        # torch keeps a module's tensors, parameters, and sizes 0 and 1, static.
        resizable = [
            path
            for path, tensor in values.items()
            if isinstance(tensor, torch.Tensor)
            and not (isinstance(tensor, torch.nn.Parameter) or tensor.is_nested)
            and not path.startswith(modules)
            and any(size > 1 for size in tensor.shape)
        ]
        return InputSummary(self.order, any(map(is_marked_dynamic, values.values())), resizable)


class CallRecorder:
    """Records the call that is made next. Given eager's `twin`, it starts from the same bytes.

    `allocated` is what the run's calls have left behind, by address. Holding it keeps them apart.
    """

    def __init__(self, arguments: Arguments, twin: Call | None, allocated: dict[int, Any]) -> None:
        self._arguments, self._twin, self._allocated = arguments, twin, allocated
        values = arguments.values()
        self._backward = Backward(values)
        # State that an earlier call allocated is each side's own result, laid out as it likes.
        self._given = {p: value for p, value in values.items() if address(value) not in allocated}
        if twin:
            _impose(twin.before, values)
        self._before = twin.before if twin else Snapshot.of(self._given.items())
        self._aliases = {
            path: tensor.data
            for path, value in self._given.items()
            if (tensor := as_tensor(value)) is not None
        }

    def forward(self, result: object, may_recycle: bool) -> Call:
        """Records the call. CUDA graphs `may_recycle` the last call's results by design."""
        outputs = self._outputs = dict(walk(result, "output"))
        state = self._state = self._arguments.values()
        for path, alias in self._aliases.items():
            # The name now means other memory, but the caller may still hold the old.
            is_tensor = isinstance(self._given[path], torch.Tensor)
            if is_tensor and address(state.get(path)) != address(alias):
                state[path + AS_PASSED] = alias
        after = Snapshot.of([*state.items(), *outputs.items()])

        callers = {address(alias) for alias in self._aliases.values()}
        in_place = {path for path, value in state.items() if address(value) in callers}
        earlier = set() if may_recycle else set(self._allocated) - set(map(address, state.values()))
        recycled = {path for path, value in outputs.items() if address(value) in earlier}
        for value in (*outputs.values(), *state.values()):
            if address(value) and address(value) not in callers:
                self._allocated[address(value)] = value
        return Call(self._before, after, set(outputs), in_place, recycled)

    def backward(self, call: Call) -> Call:
        """Makes the backward pass, if eager has one, and adds it to the record."""
        if self._backward.leaves and torch.is_inference_mode_enabled():
            return replace(call, remark="Under inference mode only the forward pass is checked.")
        if not self._backward.leaves or (self._twin and not self._twin.backward):
            return call
        roots = self._backward.roots(self._outputs, self._state)
        try:
            whole = self._backward.run(roots)
        except ForwardOnlyError as error:
            if self._twin:
                raise error.__cause__ or error from None
            return replace(call, remark=f"No gradient was compared, since eager has none: {error}")
        gradients = dict(part for path, each in whole.items() for part in walk(each, path))
        after = Snapshot.of({**self._state, **self._outputs, **gradients}.items())
        return replace(call, backward=Call(Snapshot(), after, set(gradients)), roots=[*roots])


def _impose(start: Snapshot, passed: Mapping[str, object]) -> None:
    """Copies eager's bytes in, for what no seed covers, such as the factory's own generator."""
    for path, view in start.views.items():
        tensor = as_tensor(passed.get(path))
        if tensor is None:
            raise UnrepeatableInputsError(f"`{path}` was a tensor for eager, and now is not")
        memory, wanted = storage_bytes(tensor), start.storage(view)
        layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
        if layout != (view.dtype, view.shape, view.strides, view.offset):
            raise UnrepeatableInputsError(f"`{path}` has another shape, layout or dtype now")
        size = min(len(memory), len(wanted))
        if not equal(memory[:size], wanted[:size]):
            copy_into(memory[:size], wanted[:size])

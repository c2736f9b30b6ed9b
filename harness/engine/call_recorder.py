"""Records what one call is given, and what it and its backward pass leave."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness._torch.autograd import tangents_of
from harness._torch.generators import generator_states
from harness._torch.tensors import is_plain, storage_bytes
from harness.capture.backward import Backward, BackwardError, Under, is_forward_only
from harness.compare.leaves import address, as_tensor, children, outermost, summary, walk
from harness.compare.memory import copy_into, equal
from harness.compare.snapshot import AS_PASSED, TANGENT, Call, Flags, Snapshot
from harness.engine.arguments import Arguments
from harness.engine.effect_log import EffectLog
from harness.model.consensus import Consensus

# Gets the values that a pass has left, by path, and returns more fields for its `Call`.
Notes = Callable[[Mapping[str, object]], dict[str, Any]]


class UnrepeatableInputsError(Exception):
    """The factory made other arguments than it did for eager."""


@dataclass
class Memory:
    """What the earlier calls of a run have used."""

    # What they have left behind, by address. Holding it keeps the addresses apart.
    allocated: dict[int, object] = field(default_factory=dict)
    carried: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)


class CallRecorder:
    """Records the call that is made next. Given eager's `twin`, it starts from the same bytes."""

    def __init__(
        self,
        arguments: Arguments,
        twin: Call | None,
        memory: Memory,
        is_in_sequence: bool,
        consensus: Consensus,
        notes: Notes,
    ) -> None:
        allocated = memory.allocated
        self._arguments, self._twin, self._allocated = arguments, twin, allocated
        self._is_in_sequence, self._consensus, self._notes = is_in_sequence, consensus, notes
        self.effects = EffectLog(arguments.state, is_reference=twin is None)
        values, captured = arguments.reach()
        hidden = arguments.hidden(values)
        values |= hidden
        self._backward = Backward(values, consensus.index)
        # State that an earlier call allocated is each side's own result, laid out as it likes.
        self._given = {p: value for p, value in values.items() if address(value) not in allocated}
        storages = _storages(values) if is_in_sequence else {}
        own = {path for path, each in storages.items() if each in memory.carried}
        own |= storages.keys() - self._given.keys()
        memory.carried.update(storages.values())
        if twin:
            _impose(twin, values, own)
        self._before = twin.before if twin and not own else Snapshot.of(self._given.items())
        self._aliases = {
            path: tensor.data
            for path, value in self._given.items()
            if (tensor := as_tensor(value)) is not None and path not in hidden
        }
        self._plain = {p: value for p, value in values.items() if as_tensor(value) is None}
        self._summaries = {path: summary(value) for path, value in self._plain.items()}
        self._captured = {path: (value, _mark(value)) for path, value in captured.items()}
        self._generators = generator_states()

    def forward(self, result: object, may_recycle: bool) -> Call:
        """Records the call. CUDA graphs `may_recycle` the last call's results by design."""
        outputs = self._outputs = dict(walk(result, "output"))
        state, captured = self._arguments.reach()
        hidden = self._arguments.hidden(state)
        for path, alias in self._aliases.items():
            # The name now means other memory, but the caller may still hold the old.
            is_tensor = isinstance(self._given[path], torch.Tensor)
            if is_tensor and address(state.get(path)) != address(alias):
                state[path + AS_PASSED] = alias
        # A backend may keep its own notes in a global, so only what eager changes is compared.
        changed = self._twin.captured if self._twin else set(self._changed(captured))
        state |= {path: value for path, value in captured.items() if path in changed}
        self._state, self._hidden = state | hidden, set(hidden)

        callers = {address(alias) for alias in self._aliases.values()}
        in_place = {path for path, value in state.items() if address(value) in callers}
        earlier = set() if may_recycle else set(self._allocated) - set(map(address, state.values()))
        recycled = {path for path, value in outputs.items() if address(value) in earlier}
        given = callers | {address(self._given.get(path)) for path in hidden}
        for value in (*outputs.values(), *self._state.values()):
            if address(value) and address(value) not in given:
                self._allocated[address(value)] = value
        tangents = {p + TANGENT: x for p, x in tangents_of({**self._state, **outputs}).items()}
        results = {*outputs, *(each for each in tangents if each.removesuffix(TANGENT) in outputs)}
        call = self._record(self._before, {**self._state, **outputs, **tangents}, results)
        sources = {id(v): path for path, v in reversed(self._plain.items()) if children(v) is None}
        return replace(
            call,
            in_place=in_place,
            recycled=recycled,
            plain_before=self._summaries,
            passed_on={p: sources[id(v)] for p, v in outputs.items() if id(v) in sources},
            captured=changed,
            flags=flags_of(outputs),
            **self._notes({**self._state, **outputs}),
        )

    def _changed(self, captured: Mapping[str, object]) -> Iterator[str]:
        for path, value in captured.items():
            was, mark = self._captured.get(path, (self, None))
            if mark != _mark(value) or (was is not value and summary(was) != summary(value)):
                yield path

    def _record(self, before: Snapshot, values: Mapping[str, object], outputs: set[str]) -> Call:
        of_effects, now = dict(self.effects.values()), generator_states()
        unwaited = self._consensus.unwaited(values)
        return Call(
            before,
            Snapshot.of({**values, **of_effects}.items()),
            outputs,
            hidden={*self._hidden, *of_effects},
            generators={name: (self._generators.get(name, now[name]), now[name]) for name in now},
            effects=self.effects.take_order(),
            unwaited=unwaited,
        )

    def backward(self, call: Call, under: Under, why_not: str) -> Call:
        """Makes the backward pass, if eager has one, and adds it to the record."""
        if self._backward.leaves and torch.is_inference_mode_enabled():
            return replace(call, remark="Under inference mode only the forward pass is checked.")
        if self._backward.leaves and why_not:
            return replace(call, remark=f"{why_not}, so no gradient was compared.")
        differentiates = self._is_in_sequence and self._arguments.state.differentiates
        if differentiates or not self._backward.leaves or (self._twin and not self._twin.backward):
            return call
        roots = self._backward.roots(self._outputs, self._state)
        try:
            # Until that is known, the sequence may want the graph for a backward pass of its own.
            whole = self._backward.run(roots, under, retains_graph=differentiates is None)
        except BackwardError as stop:
            if self._twin or not is_forward_only(stop.error):
                raise
            why = str(stop.error).partition("\n")[0]
            return replace(call, remark=f"No gradient was compared, since eager has none: {why}")
        gradients = dict(part for path, each in whole.items() for part in walk(each, path))
        values = {**self._state, **self._outputs, **gradients}
        backward = self._record(Snapshot(), values, {*gradients})
        backward = replace(backward, is_backward=True, **self._notes(self._backward.take_raw()))
        return replace(call, backward=backward, roots=[*roots])

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Watches a backward pass that the sequence makes itself."""
        with self._backward.gathering(), self.effects.listening():
            yield

    def with_gathered(self, call: Call) -> Call:
        whole = self._backward.gathered()
        gradients = dict(part for path, each in whole.items() for part in walk(each, path))
        backward = replace(self._record(Snapshot(), gradients, {*gradients}), is_backward=True)
        return replace(call, backward=backward, remark="")


def _storages(values: Mapping[str, object]) -> dict[str, torch.UntypedStorage]:
    tensors = {path: each for path, each in values.items() if isinstance(each, torch.Tensor)}
    return {path: each.untyped_storage() for path, each in tensors.items() if is_plain(each)}


def _mark(value: object) -> object:
    """What changes when a container or a generator is changed in place."""
    if isinstance(value, torch.Generator):
        return summary(value)
    if isinstance(value, dict):
        return list(map(id, value))
    return len(value) if isinstance(value, list | set | deque) else 0


def flags_of(outputs: Mapping[str, object]) -> dict[str, Flags]:
    tensors = {path: each for path, each in outputs.items() if isinstance(each, torch.Tensor)}
    return {
        path: Flags(tensors[path].requires_grad, tensors[path].is_inference())
        for path in outermost(tensors)
    }


def _impose(twin: Call, passed: Mapping[str, object], own: set[str]) -> None:
    """Copies eager's bytes in, for what no seed covers, such as the factory's own generator."""
    for path, view in twin.before.views.items():
        tensor = as_tensor(passed.get(path))
        wanted = view.dtype, view.shape, view.strides, view.offset
        if tensor is None:
            problem = "was a tensor for eager, and now is not"
        elif (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) != wanted:
            problem = "has another shape, layout or dtype now"
        elif path in own:
            continue
        else:
            memory, start = storage_bytes(tensor), twin.before.storage(view)
            size = min(len(memory), len(start))
            if not equal(memory[:size], start[:size]):
                copy_into(memory[:size], start[:size])
            continue
        if path not in twin.hidden:
            raise UnrepeatableInputsError(f"`{path}` {problem}")

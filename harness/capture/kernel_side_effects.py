"""What kernels do behind their schemas: use state, keep arguments, draw random numbers."""

import gc
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.generators import generator_states
from harness._torch.ops.dispatching import Dispatched, is_in_backward, tensors_in
from harness._torch.ops.library import Op, by_name, has_registered_effect, is_custom, schema_of
from harness._torch.ops.products import is_product
from harness._torch.tensors import holders
from harness.capture.state import State
from harness.compare.leaves import as_tensor
from harness.compare.overlap import has_gaps, span

Storage = torch.UntypedStorage
_Ref = weakref.ref[Storage]
_OVERWRITES = re.compile("copy_|fill_|zero_|normal_|uniform_")


@dataclass
class _CalledOp:
    """An op that the case itself has called."""

    op: Op | None  # For a kernel.
    read: list[_Ref]
    made: list[_Ref]  # What it has returned or written.
    draws: bool
    is_kept: bool  # The compiler cannot drop it, whatever becomes of its results.
    writes_state: list[_Ref] = field(default_factory=list)


@dataclass
class _InKernel:
    """What one running kernel has done to memory that is neither passed to it nor its own."""

    op: Op
    own: weakref.WeakSet[Storage]
    filled: dict[int, list[range]] = field(default_factory=dict)  # The bytes that it overwrote.
    read_back: set[int] = field(default_factory=set)
    written: list[_Ref] = field(default_factory=list)


class KernelSideEffects:
    def __init__(self, state: State) -> None:
        self._state = state
        self._steps: list[_CalledOp] = []
        self._inside: _InKernel | None = None
        self._users: weakref.WeakKeyDictionary[Storage, Op] = weakref.WeakKeyDictionary()
        self._lasting: weakref.WeakSet[Storage] = weakref.WeakSet()  # All that is not scratch.
        self._written: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.idle_ops: set[Op] = set()  # Nothing has used what some call of them returned or wrote.

    def see(self, call: Dispatched, run: Callable[[], Any]) -> Any:
        if self._inside:
            return self._see_inside(self._inside, call, run)
        if call.facts.is_view:
            return run()
        self._state.has_checkpoints |= call.facts.is_kernel or is_product(call)
        read, op, draws = _refs(call.tensors), None, call.facts.is_random
        written: list[_Ref] = []
        if call.facts.is_kernel and is_custom(call.op):
            op = call.op
            result, draws, written = self._see_kernel(call, run)
        else:
            result = run()
        made = _refs([*tensors_in(result), *call.written])
        is_kept = not made and op is None  # Such as `.item()`.
        in_backward = is_in_backward()
        self._steps.append(_CalledOp(op, read, made, draws, is_kept or in_backward, written))
        return result

    def _see_kernel(self, call: Dispatched, run: Callable[[], Any]) -> tuple[Any, bool, list[_Ref]]:
        op, state = call.op, self._state
        named = {n: list(tensors_in(x)) for n, x in by_name(op, call.args, call.kwargs).items()}
        own = weakref.WeakSet(each.untyped_storage() for each in call.tensors)

        def held() -> dict[str, int]:
            return {name: sum(map(holders, tensors)) for name, tensors in named.items()}

        before, generators = held(), generator_states()
        inside = self._inside = _InKernel(op, own)
        try:
            result = run()
        finally:
            self._inside = None
        unread = (each() for each in inside.written if id(each) not in inside.read_back)
        self._lasting.update(each for each in unread if each is not None)
        returned = {id(each.untyped_storage()) for each in tensors_in(result)}
        if held() != before and not any(id(x.untyped_storage()) in returned for x in call.tensors):
            gc.collect(0)  # A cycle is no hold.
            if kept := {name for name, number in held().items() if number > before[name]}:
                state.retained_args.setdefault(op, set()).update(kept)
        draws = generator_states() != generators
        if draws and not call.facts.is_random:
            state.untagged_random.add(op)
        schema = schema_of(op)
        if (schema.returns_nothing and not schema.mutated) or has_registered_effect(op):
            state.effects[op] = True
        return result, draws, inside.written

    def _see_inside(self, inside: _InKernel, call: Dispatched, run: Callable[[], Any]) -> Any:
        written = set(map(id, call.written))
        is_overwrite = _OVERWRITES.fullmatch(call.facts.name) or "out" in call.kwargs
        for tensor in call.tensors:
            storage = tensor.untyped_storage()
            if call.facts.name == "lift_fresh":
                inside.own.add(storage)
            if storage in inside.own:
                continue
            self._users[storage] = inside.op
            if call.facts.is_view:
                continue
            start, held = int(tensor.storage_offset()) * tensor.element_size(), weakref.ref(storage)
            place = range(start, start + span(tensor) * tensor.element_size())
            if id(tensor) in written:
                inside.written.append(held)
                self._written.add(storage)
            if id(tensor) in written and is_overwrite and not has_gaps(tensor):
                inside.filled.setdefault(id(held), []).append(place)
            elif any(
                start in each and place[-1] in each for each in inside.filled.get(id(held), ())
            ):
                inside.read_back.add(id(held))
            else:
                self._lasting.add(storage)
        result = run()
        if not call.facts.is_view:
            given = {id(each.untyped_storage()) for each in call.tensors}
            made = (each.untyped_storage() for each in tensors_in(result))
            inside.own.update(each for each in made if id(each) not in given)
        return result

    def end_call(self, named: Mapping[str, object]) -> None:
        """Draws the conclusions, while the call's results and its state are still held."""
        state = self._state
        for path, value in named.items():
            if (tensor := as_tensor(value)) is not None and tensor.untyped_storage() in self._users:
                state.users[path] = self._users[tensor.untyped_storage()]
                state.written |= {path} if tensor.untyped_storage() in self._written else set()
                is_declared = path.startswith(("state[", "state.")) or path == "state"
                is_scratch = tensor.untyped_storage() not in self._lasting and not is_declared
                (state.scratch.add if is_scratch else state.scratch.discard)(path)
        needed: set[int] = set()  # A storage has one weak reference for as long as that is held.
        for step in reversed(self._steps):
            is_used = any(each() is not None or id(each) in needed for each in step.made)
            has_effect = any(
                each() in self._lasting for each in step.writes_state if each() is not None
            )
            if step.op and not is_used and not (step.is_kept and step.made):
                self.idle_ops.add(step.op)
                state.effects |= {step.op: True} if has_effect else {}
            if is_used or step.is_kept or has_effect or step.op in state.effects:
                needed.update(map(id, step.read))
                state.draws |= step.draws
            else:
                state.has_idle_draws |= step.draws
        self._steps.clear()


def _refs(tensors: Iterable[torch.Tensor]) -> list[_Ref]:
    return [weakref.ref(each.untyped_storage()) for each in tensors]

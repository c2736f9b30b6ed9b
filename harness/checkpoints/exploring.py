"""`Explorer`: a replay that also matches eager's calls, and compares their operands."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness._torch.generators import Generators
from harness._torch.ops.dispatching import Dispatched, is_in_backward, tensors_in
from harness._torch.ops.places import Places
from harness._torch.ops.products import is_always_contiguous
from harness._torch.ops.rounding import Rounding, rounding_of
from harness._torch.tensors import is_plain, storage_bytes
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.layouts import eager_strides
from harness.checkpoints.matching import FusedValue, Matcher, Pairer, is_same_memory
from harness.checkpoints.recording import RecordedCall
from harness.checkpoints.replaying import (
    Plan,
    Replayer,
    are_same,
    dense_copy,
    made_by,
    run_as_it_is,
)
from harness.checkpoints.trace import Meeting, Spot, Step, Trace
from harness.compare.closeness import closeness
from harness.compare.constants import LARGE_FOR_STRETCHES
from harness.compare.estimate import Estimator
from harness.compare.memory import equal
from harness.compare.values import bits
from harness.graphs.canonical import display_op_name


class Explorer(Replayer):
    """With a `matcher`, it fills in the plan's calls. A `pairer` is shown each value."""

    def __init__(
        self,
        plan: Plan,
        places: Places,
        matcher: Matcher | None = None,
        pairer: Pairer | None = None,
    ) -> None:
        self._estimator = Estimator()
        super().__init__(plan, self._estimator)
        self.trace, self._places, self._matcher, self._pairer = Trace(), places, matcher, pairer
        self._makers: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._makers = weakref.WeakKeyDictionary()
        self._allocations: set[int] = set()
        self._selections: set[int] = set()
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # No argument's.
        self._launched_on_draws: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.drawn: set[str] = set()  # The paths of the ends that random numbers have gone into.
        self._latest: dict[object, Meeting] = {}  # By eager's value.
        self._parents: list[Tensor] | None = None  # Of a step whose result is recorded.
        self._has_drawn = self._is_all_drawn = False
        self.has_launched_on_draws = False

    def notes(self, values: Mapping[str, object]) -> dict[str, Any]:
        tensors = {p: x for p, x in values.items() if isinstance(x, Tensor) and is_plain(x)}
        noises = {path: self._estimator.of(each) for path, each in tensors.items()}
        makers = {path: self._maker(each) for path, each in tensors.items()}
        self.drawn = {
            p
            for p in values
            if self._is_all_drawn or (p in tensors and self.holds_draws(tensors[p]))
        }
        self.trace.ends.update(each for each in makers.values() if each is not None)
        return {
            "is_replayed": bool(self.trace.taken or self.trace.fused),
            "estimates": {path: each.cpu() for path, each in noises.items() if each is not None},
            "makers": {path: each for path, each in makers.items() if each is not None},
        }

    def _is_drawn(self, step: int | None) -> bool:
        return self._is_all_drawn or (step is not None and self.trace.steps[step].is_drawn)

    def see_launch(self, tensors: Sequence[Tensor]) -> None:
        makers = {self._maker(each) for each in tensors}
        if any(map(self.holds_draws, tensors)):  # It may have written those numbers to any of them.
            self.has_launched_on_draws = True
            self._launched_on_draws.update(each.untyped_storage() for each in tensors)
            for step in (each for each in makers if each is not None):
                self.trace.steps[step] = replace(self.trace.steps[step], is_drawn=True)

    def holds_draws(self, tensor: Tensor) -> bool:
        is_launched = tensor.untyped_storage() in self._launched_on_draws
        return is_launched or self._is_drawn(self._maker(tensor))

    def _maker(self, tensor: Tensor) -> int | None:
        return self._makers.get(tensor.untyped_storage())

    def _inside_kernel(self, call: Dispatched) -> Any:
        return run_as_it_is(call)

    def _compute(self, call: Dispatched, around: Any = None) -> Any:
        if not (call.facts.is_random or call.facts.is_kernel):
            return super()._compute(call, around)
        before = self.generators.states()
        result = super()._compute(call, around)
        self._has_drawn = self.generators.states() != before or bool(call.named.get("generator"))
        return result

    def _recorded(self, call: Dispatched, own: Checkpoint) -> RecordedCall | None:
        skipped = {name for name, each in own.operands.items() if self._is_unwritten(each)}
        if self._matcher and (own.is_kernel or not call.written):
            own = self._matcher.as_recorded(call.op, own)
            found = self._matcher.match(own, lambda each: self._maker(each) is None, skipped)
            if found and _can_take(call, own, found, self.generators):
                self.plan.calls[self._step] = found
        recorded = super()._recorded(call, own)
        for name, operand in own.operands.items() if recorded else ():
            assert recorded
            theirs = recorded.checkpoint.operands[name]
            if not (name in skipped or is_same_memory(operand, theirs)):
                spot, maker = (self._step, name), self._maker(operand)
                meeting = self._meet(spot, operand, recorded, theirs, maker)
                if self.plan.kinks is not None and meeting and self._is_kink(meeting, operand):
                    self.plan.kinks.add(spot)
                    self._estimator.rounded(operand)
        return recorded

    def _is_kink(self, meeting: Meeting, operand: Tensor) -> bool:
        storage = operand.untyped_storage()
        is_whole = operand.nbytes == storage.nbytes() and storage in self._fresh
        is_saved = operand.requires_grad and meeting.maker in self._selections
        return is_whole and is_saved and meeting.closeness.agrees

    def _is_unwritten(self, tensor: Tensor) -> bool:
        """Returns whether it is as `torch.empty` made it. The dispatcher may not see a write."""
        return self._maker(tensor) in self._allocations and not storage_bytes(tensor).any()

    def _meet(
        self, spot: Spot, own: Tensor, call: RecordedCall, theirs: Tensor, maker: int | None
    ) -> Meeting | None:
        value = maker, own.data_ptr(), own.shape, own.stride()
        earlier = self._latest.get(value)
        if earlier and not earlier.is_result and equal(bits(earlier.recorded), bits(theirs)):
            earlier.spots.append(spot)
            return earlier
        if maker is None and equal(bits(own), bits(theirs)):
            return None
        large, noise = LARGE_FOR_STRETCHES, self._estimator.of(own)
        near = closeness(own, theirs.to(own.device), noise, large, is_gradient=is_in_backward())
        copy = None if near.agrees else dense_copy(own)
        meeting = Meeting([spot], maker, call, theirs, near, self.holds_draws(own), copy)
        self.trace.meetings.append(meeting)
        self._latest[value] = meeting
        return meeting

    def _took(self, own: Checkpoint, recorded: RecordedCall, result: Any) -> None:
        self.trace.taken.append(self._step)
        is_same = are_same(own.addend, recorded.checkpoint.addend)
        self._parents = [] if is_same or own.addend.tensor is None else [own.addend.tensor]
        for name in recorded.written:
            self._estimator.exact(own.operands[name])

    def _made(self, call: Dispatched, result: Any) -> None:
        step, steps, is_taken = self._step, self.trace.steps, self._parents is not None
        makers = [self._maker(each) for each in call.tensors]
        is_drawn = self._has_drawn or self._is_all_drawn or any(map(self.holds_draws, call.tensors))
        if self._parents is not None:
            # What a kernel leaves of a larger storage still comes from where it did.
            parts = [x for x in call.written if x.nbytes < x.untyped_storage().nbytes()]
            makers = [self._maker(each) for each in (*self._parents, *parts)]
        if self.plan.recording.takes(call):
            self.trace.checkpoints.append(step)
            if call.facts.is_kernel:
                self.trace.kernels.append((call.op, self.plan.calls.get(step)))
        if (rounding := rounding_of(call)) is Rounding.SELECTS:
            self._selections.add(step)
        if not (call.written or call.facts.is_kernel):
            self._fresh.update(each.untyped_storage() for each in tensors_in(result))
        computes = rounding not in (Rounding.MOVES, Rounding.CASTS) and not is_taken
        parents = tuple(each for each in makers if each is not None)
        name = display_op_name(call.op.name())
        steps.append(
            Step(
                name,
                self._places.here(),
                parents,
                computes,
                is_drawn,
                is_in_backward(),
                call.facts.is_kernel,
            )
        )
        self._parents, self._has_drawn = None, False
        self._is_all_drawn |= is_drawn and isinstance(result, int | float)  # As from `.item()`.
        if call.facts.allocates:
            self._allocations.add(step)
            self.trace.allocates = True
        for index, each in enumerate(made_by(call, result)):
            self._makers[each.untyped_storage()] = step
            if self._pairer and not (is_taken or call.facts.allocates):
                self._pairer.see((step, index), each)
        super()._made(call, result)

    def _goes_on_from(self, spot: Spot, tensor: Tensor, value: FusedValue) -> bool:
        theirs = value.values.reshape(tensor.shape)
        meeting = self._meet(spot, tensor, value.call, theirs, self._step)
        assert meeting
        if not (value.is_result or meeting.closeness.agrees):  # It need not be the same value.
            self.trace.meetings.pop()
            del self.plan.values[spot]
            return False
        if value.is_result:
            meeting.is_fused = True
            self.trace.fused.append(self._step)
        self._estimator.exact(tensor)
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            self.trace.replaced.add(self._step)
        return True


def _can_take(
    call: Dispatched, own: Checkpoint, recorded: RecordedCall, generators: Generators
) -> bool:
    if own.is_kernel:
        return True
    theirs = recorded.checkpoint.addend
    if not are_same(own.addend, theirs):
        is_lost = not theirs.alpha or (
            theirs.tensor is not None and not theirs.tensor.isfinite().all()
        )
        if is_lost or not call.tensors[0].is_floating_point():
            return False
    if own.strides == recorded.strides or is_always_contiguous(own.name):
        return True
    return eager_strides(call, own, recorded, generators) is not None

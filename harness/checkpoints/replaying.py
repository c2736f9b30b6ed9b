"""`Replayer`: has eager take each checkpoint's result from the recording, and run nothing there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from harness._torch.generators import Generators
from harness._torch.ops.dispatching import Dispatched, dispatched, tensors_in
from harness._torch.ops.products import Addend, is_always_contiguous
from harness.checkpoints.checkpoint import Checkpoint, checkpoint_of
from harness.checkpoints.layouts import eager_strides, laid_out_like, with_strides
from harness.checkpoints.matching import FusedValue, is_same_memory
from harness.checkpoints.recording import RecordedCall, Recording
from harness.checkpoints.trace import Spot
from harness.compare.memory import equal
from harness.compare.values import bits

Around = Callable[[Dispatched], Any]
aten = torch.ops.aten


@dataclass(frozen=True)
class Plan:
    """What eager takes from the recording, by the index of its step."""

    recording: Recording
    runs_kernels: bool  # For what they do besides their results, which are still the recorded ones.
    calls: dict[int, RecordedCall] = field(default_factory=dict)
    values: dict[Spot, FusedValue] = field(default_factory=dict)
    # Results of ReLU and its kin that agree. Eager keeps the recorded ones for its backward pass,
    # where one that rounds to the other side of zero would change a gradient wholly. None: never.
    kinks: set[Spot] | None = field(default_factory=set)

    def without(self, spots: Collection[Spot]) -> Plan:
        steps = {step for step, which in spots if isinstance(which, str)}
        calls = {step: each for step, each in self.calls.items() if step not in steps}
        values = {spot: each for spot, each in self.values.items() if spot not in spots}
        return replace(self, calls=calls, values=values)


def run_as_it_is(call: Dispatched) -> Any:
    return call.run(call.args, call.kwargs)


class Replayer:
    """What `EveryOp` calls in one run. `inner` makes the calls of the steps in `focus`, or of all.

    At the spots in `mixed`, eager makes its own call, on values of which that share is recorded.
    """

    def __init__(
        self,
        plan: Plan,
        inner: Around | None = None,
        focus: Collection[int] | None = None,
        wanted: Collection[Spot] = (),
        mixed: Mapping[Spot, float] | None = None,
    ) -> None:
        self.plan, self._inner, self._focus = plan, inner or run_as_it_is, focus
        self._wanted, self._mixed = wanted, mixed or {}
        self.copies: dict[Spot, Tensor] = {}  # Of eager's values at the `wanted` spots.
        self._step, self._kernels = -1, 0
        self.generators = Generators()  # Those from which the run draws.

    def __call__(self, call: Dispatched) -> Any:
        if call.facts.is_view:
            return run_as_it_is(call)
        if self._kernels:
            return self._inside_kernel(call)
        self._step, recording = self._step + 1, self.plan.recording
        own = checkpoint_of(call, recording.lent) if recording.takes(call) else None
        result = self._checkpoint(call, own) if own else self._compute(call)
        self._made(call, result)
        return result

    def notes(self, values: Mapping[str, object]) -> dict[str, Any]:
        """Returns fields for the `Call` that has left these values."""
        return {}

    def see_launch(self, tensors: Sequence[Tensor]) -> None:
        """Learns that a Triton kernel has run on these, which no op shows."""

    def _inside_kernel(self, call: Dispatched) -> Any:
        return self._around(call)

    def _around(self, call: Dispatched) -> Any:
        is_chosen = self._focus is None or self._step in self._focus
        return self._inner(call) if is_chosen else run_as_it_is(call)

    def _compute(self, call: Dispatched, around: Around | None = None) -> Any:
        self._kernels += call.facts.is_kernel
        try:
            return (around or self._around)(call)
        finally:
            self._kernels -= call.facts.is_kernel

    def _recorded(self, call: Dispatched, own: Checkpoint) -> RecordedCall | None:
        found = self.plan.calls.get(self._step)
        theirs = found and (found.checkpoint.kind, found.checkpoint.dtypes)
        return found if theirs == (own.kind, own.dtypes) else None

    def _checkpoint(self, call: Dispatched, own: Checkpoint) -> Any:
        if not (recorded := self._recorded(call, own)):
            return self._compute(call)
        twins = {}
        for name, operand in own.operands.items():
            self._keep((self._step, name), operand)
            if (share := self._mixed.get((self._step, name))) is not None:
                twins[id(operand)] = _mixture(operand, recorded.checkpoint.operands[name], share)
            elif (self._step, name) in (self.plan.kinks or ()):
                overwrite(operand, recorded.checkpoint.operands[name])
        if not twins:
            return self._take(call, own, recorded)
        for each in call.written:
            if id(each) in twins:
                overwrite(each, twins.pop(id(each)))
        args, kwargs = call.changed(lambda each: twins.get(id(each), each))
        return self._compute(replace(call, args=args, kwargs=kwargs))

    def _take(self, call: Dispatched, own: Checkpoint, recorded: RecordedCall) -> Any:
        if self.plan.runs_kernels and (own.is_kernel or call.facts.is_random):
            real = self._compute(call, run_as_it_is)
            # It may return memory that it keeps, or an argument's.
            pairs = list(
                zip(tensors_in(real), tensors_in(recorded.revive(own.operands)), strict=False)
            )
            for one, other in pairs:
                if (one.shape, one.dtype) == (other.shape, other.dtype) and not equal(
                    bits(one), bits(other)
                ):
                    overwrite(one, other)
            result = real
        else:
            result = recorded.revive(own.operands)
            if recorded.generators:
                self.generators.move_to(recorded.generators)
            if (
                not own.is_kernel
                and own.strides != recorded.strides
                and not is_always_contiguous(own.name)
            ):
                result = with_strides(
                    result, eager_strides(call, own, recorded, self.generators) or []
                )
        for name, values in recorded.written.items():
            overwrite(own.operands[name], values)
        self._took(own, recorded, result)
        theirs = recorded.checkpoint.addend
        return (
            result
            if are_same(own.addend, theirs)
            else self._with_addend(result, own.addend, theirs)
        )

    def _took(self, own: Checkpoint, recorded: RecordedCall, result: Any) -> None:
        pass

    def _with_addend(self, result: Tensor, own: Addend, theirs: Addend) -> Tensor:
        steps: list[tuple[Any, Any, dict[str, float]]] = []
        if theirs.tensor is not None:
            steps.append(
                (aten.sub_.Tensor, theirs.tensor.to(result.device), {"alpha": theirs.beta})
            )
        if own.alpha != theirs.alpha:
            steps.append((aten.mul_.Tensor, own.alpha / theirs.alpha, {}))
        if own.tensor is not None:
            steps.append((aten.add_.Tensor, own.tensor, {"alpha": own.beta}))
        for op, other, options in [(aten.mul_.Tensor, 1.0, {}), *steps]:  # The first only rounds.
            self._around(
                dispatched(op, result, other, **{x: y for x, y in options.items() if y != 1})
            )
        return result

    def _made(self, call: Dispatched, result: Any) -> None:
        for index, tensor in enumerate(made_by(call, result) if self.plan.values else ()):
            value = self.plan.values.get(spot := (self._step, index))
            if value and (value.values.numel(), value.values.dtype) == (
                tensor.numel(),
                tensor.dtype,
            ):
                self._keep(spot, tensor)
                if self._goes_on_from(spot, tensor, value):
                    share = self._mixed.get(spot)
                    overwrite(
                        tensor,
                        value.values if share is None else _mixture(tensor, value.values, share),
                    )

    def _goes_on_from(self, spot: Spot, tensor: Tensor, value: FusedValue) -> bool:
        return True

    def _keep(self, spot: Spot, tensor: Tensor) -> None:
        if spot in self._wanted:
            self.copies[spot] = dense_copy(tensor)


def made_by(call: Dispatched, result: Any) -> list[Tensor]:
    return list({id(each): each for each in (*tensors_in(result), *call.written)}.values())


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def are_same(own: Addend, theirs: Addend) -> bool:
    one, other = own.tensor, theirs.tensor
    if one is None or other is None:
        return one is other and own.alpha == theirs.alpha
    if (own.alpha, own.beta, one.shape, one.dtype) != (
        theirs.alpha,
        theirs.beta,
        other.shape,
        other.dtype,
    ):
        return False
    return is_same_memory(one, other) or equal(bits(one), bits(other))


def overwrite(tensor: Tensor, values: Tensor) -> None:
    once = tuple(slice(None if step else 1) for step in tensor.stride())
    bits(tensor)[once].copy_(bits(values).reshape(tensor.shape)[once])


def _mixture(own: Tensor, recorded: Tensor, share: float) -> Tensor:
    draws = torch.rand(own.shape, generator=torch.Generator(), device="cpu").to(own.device)
    theirs = bits(recorded).reshape(own.shape).to(own.device)
    return laid_out_like(own, torch.where(draws < share, theirs, bits(own)).view(own.dtype))

"""`Recording`: the operands and results of each checkpoint that compiled code has called."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from harness._torch.distributed import functional
from harness._torch.generators import SavedGenerators, generator_states
from harness._torch.ops.dispatching import (
    Dispatched,
    EveryOp,
    Recorder,
    is_compiling,
    is_in_backward,
    tensors_in,
)
from harness._torch.ops.library import Op
from harness._torch.pytree import tree_leaves, tree_map
from harness._torch.tensors import storage_bytes
from harness.checkpoints.checkpoint import Checkpoint, checkpoint_of, is_bytes_alone, is_checkpoint
from harness.compare.leaves import address
from harness.compare.memory import equal, kept, revived
from harness.compare.overlap import overlap, span
from harness.compare.values import bits, is_inexact


@dataclass(frozen=True)
class _Result:
    """Stands for a tensor in a recorded result."""

    home: str | int  # The operand in whose storage it lies, or which of the call's own storages.
    dtype: torch.dtype
    device: torch.device
    layout: tuple[Any, ...]


@dataclass(eq=False)
class RecordedCall:
    op: Op
    checkpoint: Checkpoint  # Its tensors are copies from before the call, unless they are lent.
    strides: Hashable  # Of the operands, as they were passed.
    call: int  # Of the case.
    is_backward: bool
    written: dict[str, Tensor] = field(default_factory=dict)  # What a kernel left in its operands.
    result: Any = None
    storages: list[Tensor] = field(default_factory=list)
    generators: SavedGenerators | None = None  # As it has left them, if it has drawn.

    def revive(self, operands: dict[str, Tensor]) -> Any:
        """Makes the result anew, as a call with these operands would return it."""
        own: dict[int, torch.UntypedStorage] = {}

        def tensor(each: object) -> object:
            if not isinstance(each, _Result):
                return each
            if isinstance(each.home, str):
                storage = operands[each.home].untyped_storage()
            elif (storage := own.get(each.home)) is None:  # type: ignore[assignment]
                memory = revived(self.storages[each.home], each.device)
                storage = own[each.home] = memory.untyped_storage()
            return torch.empty(0, dtype=each.dtype, device=each.device).set_(storage, *each.layout)

        return (
            tensor(self.result)
            if isinstance(self.result, _Result)
            else tree_map(tensor, self.result)
        )

    def can_be_rounded_to(self, own: Checkpoint) -> bool:
        """Returns whether it is a plain call on floats that are at least as wide as eager's."""
        pairs = zip(self.checkpoint.dtypes, own.dtypes, strict=True)
        results = [each for each in tree_leaves(self.result) if isinstance(each, _Result)]
        return (
            all(
                x == y or (is_inexact(x) and is_inexact(y) and x.itemsize > y.itemsize)
                for x, y in pairs
            )
            and sorted(map(str, (x.home for x in results))) == sorted(map(str, range(len(results))))
            and not (self.written or self.checkpoint.shared_writes)
        )

    def round_to(self, own: Checkpoint) -> None:
        """Rounds its operands to the dtypes of eager's call, and its results along with them."""
        narrow = dict(zip(self.checkpoint.dtypes, own.dtypes, strict=True))
        operands = {n: x.to(own.operands[n].dtype) for n, x in self.checkpoint.operands.items()}
        self.checkpoint = replace(self.checkpoint, operands=operands)

        def rounded(each: object) -> object:
            if not (isinstance(each, _Result) and isinstance(each.home, int)):
                return each
            values = (
                self.storages[each.home].view(each.dtype).to(narrow.get(each.dtype, each.dtype))
            )
            self.storages[each.home] = values.view(torch.uint8)
            return replace(each, dtype=values.dtype)

        self.result = tree_map(rounded, self.result)

    def made(self) -> list[Tensor]:
        """Returns the values that the call has computed."""
        results = (x for x in tree_leaves(self.result) if isinstance(x, _Result))
        own = [
            _viewed(self.storages[each.home], each.dtype, *each.layout)
            for each in results
            if isinstance(each.home, int) and all(each.layout[1])
        ]
        return [*own, *self.written.values()]


# Is called before a kernel. What it returns is called after it, with the result and its record.
SeeKernel = Callable[[Dispatched], Callable[[Any, RecordedCall | None], None]]


class Recording:
    """Hand `mode` to `call_under` or `graphs_under`. It changes no bit of what is computed."""

    def __init__(
        self,
        lent: Collection[int] = (),
        can_spend: Callable[[int], bool] = lambda nbytes: True,
        guarded: Callable[[], AbstractContextManager[object]] = nullcontext,
        takes_collectives: bool = False,
    ) -> None:
        """What lies in the `lent` storages is not copied. It stops once it cannot spend.

        Its own work is done under `guarded`, which may keep an exception from the program.
        """
        self.lent, self._can_spend, self._guarded = lent, can_spend, guarded
        self.calls: list[RecordedCall] = []
        self.call = 0  # Of the case.
        self.is_on = True
        self.see_kernel: SeeKernel | None = None
        self.has_other_collectives = False  # Than those that it takes.
        self._takes_collectives = takes_collectives
        self._unwaited: list[tuple[RecordedCall, Dispatched, Any]] = []

    def takes(self, call: Dispatched) -> bool:
        return is_checkpoint(call) or (self._takes_collectives and functional.is_collective(call))

    @property
    def mode(self) -> EveryOp:
        return Recorder(self._record, enters_kernels=False)

    def close(self) -> None:
        """Frees the copies, which hooks on the call's autograd graph would keep alive."""
        self.calls, self._unwaited, self.is_on = [], [], False
        self._can_spend, self.see_kernel = lambda nbytes: False, None

    def wait_for_collectives(self) -> None:
        """Completes those whose results the compiled code has handed on as they were."""
        for _, _, result in self._unwaited:
            for each in tensors_in(result):
                functional.wait_for(each)
        self._keep_collectives(None)

    def _record(self, call: Dispatched) -> Any:
        if self._unwaited and functional.is_wait(call):
            result = call.run(call.args, call.kwargs)
            with self._guarded():
                self._keep_collectives(set(map(address, call.tensors)))
            return result
        if not self.takes(call) or is_compiling():
            self.has_other_collectives |= call.facts.is_kernel and not functional.is_wait(call)
            return call.run(call.args, call.kwargs)
        finish = seen = None
        with self._guarded():
            is_collective = functional.is_collective(call)
            finish = self._begin(functional.in_functional_form(call) if is_collective else call)
            if self.see_kernel and call.facts.is_kernel and not is_collective:
                seen = self.see_kernel(call)
        result = call.run(call.args, call.kwargs)
        with self._guarded():
            recorded = finish(result) if finish else None
            if seen:
                seen(result, recorded)
        return result

    def _keep_collectives(self, waited: Collection[int] | None) -> None:
        """Keeps the results that lie at those addresses, or all."""
        pending, self._unwaited = self._unwaited, []
        for recorded, call, result in pending:
            if waited is not None and not any(address(x) in waited for x in tensors_in(result)):
                self._unwaited.append((recorded, call, result))
                continue
            apart = replace(recorded.checkpoint, operands={})
            if not self._keep_result(recorded, call, apart, tree_map(_compact, result)):
                self.calls.remove(recorded)

    def _begin(self, call: Dispatched) -> Callable[[Any], RecordedCall | None] | None:
        live = checkpoint_of(call, self.lent) if self._can_copy() else None
        if not live or _overwrites_operand(call, live):
            return None
        layouts, addend = _layouts(live), live.addend
        copy = replace(
            live,
            operands={n: self._held(x, live.is_collective) for n, x in live.operands.items()},
            addend=addend
            if addend.tensor is None
            else replace(addend, tensor=self._held(addend.tensor)),
        )
        recorded = RecordedCall(call.op, copy, live.strides, self.call, is_in_backward())

        may_draw = live.is_kernel or call.facts.is_random
        generators = generator_states() if may_draw else None

        def finish(result: Any) -> RecordedCall | None:
            if may_draw and generators != generator_states():
                recorded.generators = SavedGenerators.now()
            if live.is_collective:
                self.calls.append(recorded)
                self._unwaited.append((recorded, call, result))
                if not functional.is_waited_for_later(call):
                    self._keep_collectives(set(map(address, tensors_in(result))))
            # A kernel may resize an argument, or swap its storage.
            elif layouts == _layouts(live) and self._keep_result(recorded, call, live, result):
                self.calls.append(recorded)
            else:
                return None
            return recorded

        return finish

    def _can_copy(self) -> bool:
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return self.is_on and not is_captured

    def _is_lent(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self.lent

    def _held(self, tensor: Tensor, may_change: bool = False) -> Tensor:
        if (self._is_lent(tensor) and not may_change) or not tensor.numel():
            return tensor.detach()
        start = int(tensor.storage_offset()) * tensor.element_size()
        memory = storage_bytes(tensor)[start : start + span(tensor) * tensor.element_size()]
        if not self._spend(len(memory)):
            return tensor.new_empty(0)
        return _viewed(kept(memory), tensor.dtype, 0, tensor.shape, tensor.stride())

    def _spend(self, nbytes: int) -> bool:
        self.is_on = self.is_on and self._can_spend(nbytes)
        return self.is_on

    def _keep_result(
        self, recorded: RecordedCall, call: Dispatched, live: Checkpoint, result: Any
    ) -> bool:
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if not (self.is_on and all(map(is_bytes_alone, tensors))):
            return False
        homes: dict[int, str | int] = {}
        for name, each in live.operands.items() if live.is_kernel else ():
            homes.setdefault(each.untyped_storage().data_ptr(), name)
            if not self._is_lent(each):
                # A declared write is taken whole, since what it left alone may be uninitialised.
                is_declared = any(each is other for other in call.written)
                if is_declared or not equal(bits(each), bits(recorded.checkpoint.operands[name])):
                    recorded.written[name] = self._held(each)

        def keep(each: object) -> object:
            if not isinstance(each, Tensor):
                return each
            if call.written and not live.is_kernel:
                each = _compact(each)
            memory = storage_bytes(each)
            if memory.data_ptr() not in homes or not len(memory):
                homes[memory.data_ptr()] = len(recorded.storages)
                recorded.storages.append(kept(memory) if self._spend(len(memory)) else memory[:0])
            alive.append(each)
            layout = each.storage_offset(), each.shape, each.stride()
            return _Result(homes[memory.data_ptr()], each.dtype, each.device, layout)

        alive: list[Tensor] = []  # So that no address is used twice.
        recorded.result = keep(result) if isinstance(result, Tensor) else tree_map(keep, result)
        return self.is_on


def _compact(tensor: Tensor) -> Tensor:
    """Returns the result as the op makes it when it is given no `out=`."""
    is_plain = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if is_plain else tensor.clone(memory_format=torch.contiguous_format)


def _viewed(memory: Tensor, dtype: torch.dtype, offset: Any, shape: Any, strides: Any) -> Tensor:
    usable = len(memory) - len(memory) % dtype.itemsize
    return memory[:usable].view(dtype).as_strided(shape, strides, offset)


def _layouts(checkpoint: Checkpoint) -> list[object]:
    return [(x.data_ptr(), x.shape, x.stride()) for x in checkpoint.operands.values()]


def _overwrites_operand(call: Dispatched, checkpoint: Checkpoint) -> bool:
    """Returns whether a product's result may be wrong though its operands are right."""
    operands = checkpoint.operands.values()
    pairs = ((x, y) for x in call.written for y in operands if address(x) == address(y))
    return not checkpoint.is_kernel and any(overlap(*each) for each in pairs)

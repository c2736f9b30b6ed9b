"""Decides, for each op of a twin that the recording does not answer, whether and where it runs."""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from harness._torch.distributed import functional
from harness._torch.generators import PrivateGenerators
from harness._torch.ops.dispatching import Dispatched, OpFacts, tensors_in
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import coordinates, has_registered_effect, is_custom
from harness.checkpoints.replaying import Around
from harness.graphs.canonical import display_op_name
from harness.watching.kernel_calls import KernelCalls, is_idle
from harness.watching.kernels import LARGEST_CALL, Kernels
from harness.watching.lending import Loans
from harness.watching.refusals import CannotCheckError, ForeignWriteError, HiddenStateError


class TwinCalls:
    """Those of one run. Here it runs torch's ops, and no kernel that the real call has run."""

    def __init__(
        self,
        inner: Around,
        loans: Loans,
        generators: PrivateGenerators,
        kernels: Kernels,
        calls: KernelCalls,
        tick: Callable[[], None],
    ) -> None:
        self._inner, self._loans, self._generators = inner, loans, generators
        self._kernels, self._calls, self._tick = kernels, calls, tick
        self.see_kernel: Callable[[Dispatched], None] = lambda call: None
        self._own: weakref.WeakSet[torch.UntypedStorage] | None = None
        self._depth = 0
        self.raised: OpFacts | None = None  # Of the outermost op that has.

    def write_only_to(self, own: Iterable[torch.Tensor]) -> None:
        """Stops a function that is allowed in the graph from writing to the program's tensors."""
        self._own = weakref.WeakSet(each.untyped_storage() for each in own)

    def __call__(self, call: Dispatched) -> Any:
        try:
            return self._make(call)
        except Exception:
            self.raised = call.facts
            raise

    def _make(self, call: Dispatched) -> Any:
        self._tick()
        if functional.is_wait(call) and not functional.is_only_rank():  # Nothing has been issued.
            return call.args[0]
        if call.facts.name == "_print":
            return None
        if functional.stays_on_its_rank(call):
            return call.run(call.args, call.kwargs)
        if call.facts.is_kernel and not self._depth:
            self.see_kernel(call)
            call = replace(call, run=functools.partial(self._run_kernel, call))
        elif call.facts.is_random and not call.facts.is_kernel:
            call = replace(call, run=functools.partial(self._draw, call))
        if self._own is None:
            return self._inner(self._loans.guard(call))
        for each in () if self._depth else call.written:
            if each.untyped_storage() not in self._own:
                raise ForeignWriteError(each.untyped_storage().data_ptr())
        result = self._inner(self._loans.guard(call))
        if not call.facts.is_view or call.facts.name == "lift_fresh":
            self._own.update(each.untyped_storage() for each in tensors_in(result))
        return result

    def _draw(self, call: Dispatched, args: Args, kwargs: Kwargs) -> Any:
        if call.named.get("generator") is not None:
            raise CannotCheckError("unsafe", "it draws from a generator of the program's")
        return self._generators.draw(call, args, kwargs)

    def _run_kernel(self, call: Dispatched, args: Args, kwargs: Kwargs) -> Any:
        op, name = call.op, display_op_name(call.op.name())
        call = replace(call, args=args, kwargs=kwargs)
        if coordinates(op) and not functional.is_only_rank():
            if functional.is_collective(call):  # Whether anything uses it is asked afterwards.
                return functional.zeros_in_place_of(call)
            raise CannotCheckError("unsafe", f"it calls {name}, which other ranks would not repeat")
        if is_custom(op):
            if is_idle(op):
                return None
            if has_registered_effect(op):
                raise HiddenStateError(name)
            self._kernels.keep_example(call, LARGEST_CALL)
            if self._calls.has_run(op) and self._kernels.may_run_elsewhere(op):
                return self._kernels.run_elsewhere(call)
            if self._calls.has_run(op) or self._kernels.has_state(op):
                raise HiddenStateError(name)
        self._depth += 1
        try:
            return call.run(args, kwargs)
        finally:
            self._depth -= 1

"""Checks the contracts of kernels on the very calls that a watched program makes of them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import torch

from harness._torch.ops.definitions import note_kernel
from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.library import Op
from harness._torch.pytree import leaves_by_path, tree_leaves
from harness._torch.tensors import is_plain
from harness.capture.frozen_args import CannotFreezeError
from harness.capture.frozen_call import FrozenCall
from harness.capture.op_calls import Detail, call_key
from harness.checkpoints.recording import RecordedCall
from harness.checks.contracts import kernel_run, rules
from harness.checks.contracts.fake_kernel import fake_breaches_on
from harness.compare.leaves import address
from harness.compare.overlap import overlap
from harness.compare.values import bits
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.system.threads import OtherThreads
from harness.watching.kernels import LARGEST_CALL, Kernels, freeze_call

_SHARED = "an argument changed while other threads ran, so a write to it is not told from theirs"


class RealContracts:
    """Those of one checked call. A new kind of call is also kept, for what only a trial shows."""

    def __init__(self, kernels: Kernels, others: OtherThreads) -> None:
        self._kernels, self._others = kernels, others
        self._outcomes: dict[Op, Outcome] = {}
        self._kept: list[FrozenCall] = []

    def see(self, call: Dispatched) -> Callable[[Any, RecordedCall | None], None]:
        outcome = self._outcomes.setdefault(call.op, Outcome())
        key = call_key(call.op, call.args, call.kwargs, Detail.LAYOUT)
        if is_new := key not in self._kernels.seen_calls:
            self._kernels.seen_calls.add(key)
            self._keep(call, outcome)
        tensors = _tensors_of(call)
        layouts = {path: _layout(each) for path, each in tensors.items()}
        stop_looking = note_kernel(call.op)

        def finish(result: Any, recorded: RecordedCall | None) -> None:
            stop_looking()
            reshaped = [path for path, each in tensors.items() if _layout(each) != layouts[path]]
            written = dict(_undeclared_writes(call, tensors, recorded)) if recorded else {}
            if written and self._others.have_run():
                outcome.unchecked.append(rules.not_examined(call.op.name(), _SHARED))
                written = {}
            if is_new or reshaped or written:
                with suppress(CannotFreezeError):  # `_keep` has listed it.
                    outcome.findings += _breaches(call, result, reshaped, written)

        return finish

    def _keep(self, call: Dispatched, outcome: Outcome) -> None:
        kernels = self._kernels
        kernels.keep_example(call)
        if not (why := kernels.why_not_examined(call.op)) and kernels.wants_more_of(call.op):
            if frozen := freeze_call(call, LARGEST_CALL - sum(x.nbytes for x in self._kept)):
                self._kept.append(frozen)
            else:
                why = "its arguments are too large to be copied, or have no memory of their own"
        if why:
            outcome.unchecked.append(rules.only_as_called(call.op.name(), why))

    def take(self, ops: Collection[Op]) -> Outcome:
        """Judges the calls so far of these ops. A backend may call others that no graph holds."""
        outcomes, kept, self._outcomes, self._kept = self._outcomes, self._kept, {}, []
        found = self._kernels.examine([each for each in kept if each.overload in ops])
        for each in (outcome for op, outcome in outcomes.items() if op in ops):
            found.add(each)
        return Outcome(self._kernels.new_among(found.findings), found.unchecked)


def _tensors_of(call: Dispatched) -> dict[str, torch.Tensor]:
    leaves = (x for name, value in call.named.items() for x in leaves_by_path(value, name).items())
    return {p: x for p, x in leaves if isinstance(x, torch.Tensor) and is_plain(x)}


def _layout(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _undeclared_writes(
    call: Dispatched, tensors: dict[str, torch.Tensor], recorded: RecordedCall
) -> Iterator[tuple[str, int]]:
    for path, after in recorded.written.items():
        own = tensors[path]
        if not any(address(own) == address(each) and overlap(own, each) for each in call.written):
            yield path, int((bits(after) != bits(recorded.checkpoint.operands[path])).sum())


def _breaches(
    call: Dispatched, result: Any, reshaped: list[str], written: dict[str, int]
) -> Iterator[Finding]:
    outline, tensors = FrozenCall.outline(call.op, call.args, call.kwargs), _tensors_of(call)
    for path in reshaped:
        now = f"shape {list(tensors[path].shape)} and strides {list(tensors[path].stride())}"
        yield kernel_run.reshaping(outline, path, f"it now has {now}, or lies elsewhere")
    for path, number in written.items():
        yield kernel_run.undeclared_write(outline, path, number)
    owners = {address(each): path for path, each in reversed(tensors.items())}
    if not kernel_run.may_alias(outline):
        returned = kernel_run.tensors_returned(result)
        yield from kernel_run.shared_results(
            outline, returned, lambda x: owners.get(address(x)), ()
        )
    # torch has no fake form of an arbitrary object.
    if not (reshaped or any(isinstance(x, torch.ScriptObject) for x in tree_leaves(call.named))):
        yield from fake_breaches_on(outline, call.args, call.kwargs, result)

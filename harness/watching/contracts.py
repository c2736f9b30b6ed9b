"""The contracts of the ops that a watched program calls, once for each distinct call."""

from dataclasses import replace

import torch

from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.library import coordinates
from harness._torch.pytree import tree_leaves
from harness._torch.tensors import is_plain
from harness.capture.frozen_call import CannotFreezeError, FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.examining import RefusedError, examine
from harness.checks.contracts.rules import Contracts
from harness.execute import safest_executor
from harness.execute.executor import Died, Unsent
from harness.graphs.canonical import display_op_name
from harness.model.errors import first_line
from harness.model.unchecked import Unchecked


class ContractChecker:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._broken: set[object] = set()
        self._pending: dict[int, FrozenCall] = {}
        self._unchecked: list[Unchecked] = []

    def see(self, made: Dispatched) -> None:
        key = hash((made.op, *map(_mark, tree_leaves([made.args, made.kwargs]))))
        if key in self._seen or key in self._pending or coordinates(made.op):
            return
        try:
            self._pending[key] = replace(FrozenCall.of(made.op, made.args, made.kwargs), grads=())
        except CannotFreezeError as error:
            self._unchecked.append(_not_checked(display_op_name(made.op.name()), error))

    def forget(self) -> None:
        """Drops the calls of a run that had to stop, of which one has an effect."""
        self._pending.clear()

    def check(self) -> Contracts:
        """Examines the new calls in another process, where kernels cannot touch the program."""
        calls, found = list(self._pending.values()), Contracts([], self._unchecked)
        self._seen.update(self._pending)
        self._pending, self._unchecked = {}, []
        answers = safest_executor().map(_examine, calls) if calls else []
        for call, answer in zip(calls, answers, strict=True):
            if isinstance(answer, Unsent):
                found.unchecked.append(_not_checked(call.name, answer.how))
            elif isinstance(answer, Died):
                found.unchecked.append(_not_checked(call.name, f"its process {answer.how}"))
            else:
                found.add(answer)
        new = [x for x in rules.distinct(found.breaches) if x.identity not in self._broken]
        self._broken.update(each.identity for each in new)
        return Contracts(new, found.unchecked)


def _examine(call: FrozenCall) -> Contracts:
    try:
        with torch.compiler.set_stance("force_eager"):
            return Contracts(examine(call))
    except RefusedError as error:
        return Contracts([], [_not_checked(call.name, error)])
    except Exception as error:
        return Contracts([], [_not_checked(call.name, first_line(error))])


def _not_checked(op: str, why: object) -> Unchecked:
    return Unchecked("contract", f"The contract of {op} was not checked in some calls: {why}.")


def _mark(value: object) -> object:
    if isinstance(value, torch.Tensor) and is_plain(value):
        return value.dtype, value.device, value.shape, value.stride(), not value.storage_offset()
    return value if isinstance(value, int | str | torch.dtype | None) else type(value)

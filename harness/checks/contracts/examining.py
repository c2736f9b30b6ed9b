"""All the contract checks of one call."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.ops.library import coordinates, is_composite
from harness._torch.ops.running import opcheck_complaints
from harness._torch.pytree import tree_leaves
from harness._torch.tensors import fill_with_zeros
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.capture.op_calls import OpCalls
from harness.checks.contracts import kernel_run, rules
from harness.checks.contracts.fake_kernel import fake_breaches
from harness.checks.contracts.rules import breach
from harness.checks.contracts.schemas import schema_breaches
from harness.model.findings import Finding
from harness.model.raising import UserCodeError, users_code

_LARGEST_FOR_OPCHECK = 1 << 28
_MOST_INNER_CALLS = 20


@dataclass
class InnerCalls:
    """Collects the calls of custom ops that a function or a formula makes, from C++ too."""

    caller: str = ""  # In words, of the calls that come next.
    _calls: OpCalls = field(default_factory=lambda: OpCalls(most=_MOST_INNER_CALLS))
    _callers: dict[str, str] = field(default_factory=dict)
    _is_inside: bool = False  # What a kernel calls, the compiler does not see.

    def mode(self) -> EveryOp:
        return EveryOp(self._around, fill_with_zeros)

    def _around(self, made: Dispatched) -> Any:
        if self._is_inside or not made.facts.is_kernel or coordinates(made.op):
            return made.run(made.args, made.kwargs)
        self._callers.setdefault(self._calls.see(made.op, made.args, made.kwargs), self.caller)
        self._is_inside = True
        try:
            return made.run(made.args, made.kwargs)
        finally:
            self._is_inside = False

    def breaches(self) -> list[Finding]:
        found = []
        for key, call in self._calls.calls.items():
            with suppress(UserCodeError):  # A kernel with state may not take the same call twice.
                breaches, caller = examine(replace(call, grads=())), self._callers[key]
                found += [replace(x, details=[*x.details, f"made by: {caller}"]) for x in breaches]
        return rules.distinct(found)


def examine(call: FrozenCall, under: kernel_run.UnderKernel = nullcontext) -> list[Finding]:
    """Checks the call's contract. Raises UserCodeError if the kernel refuses it."""
    if isinstance(call.op, FunctionOp):
        return _of_function(call)
    with call.autocasting():
        return _of_op(call, under)


def examine_writes(call: FrozenCall) -> list[Finding]:
    """Checks only what the call writes, in one run. Raises UserCodeError."""
    found = kernel_run.write_breaches(kernel_run.KernelRun.of(call))
    is_function = isinstance(call.op, FunctionOp)
    return [each for each in found if each.code == rules.STRAY_WRITE or not is_function]


def _of_function(call: FrozenCall) -> list[Finding]:
    """Checks that a function, which has no schema, stays in its arguments and calls sound ops."""
    inner = InnerCalls(call.name)
    try:
        run = kernel_run.KernelRun.of(call, lambda _: inner.mode())
    except UserCodeError as stop:
        if "not resizable" in str(stop.error):
            return inner.breaches()
        raise
    strays = [each for each in kernel_run.write_breaches(run) if each.code == rules.STRAY_WRITE]
    return strays or inner.breaches()


def _of_op(call: FrozenCall, under: kernel_run.UnderKernel) -> list[Finding]:
    try:
        run = kernel_run.KernelRun.of(call, under)
    except UserCodeError as stop:
        if "not resizable" in str(stop.error) and call.views:
            return [_grown(call)]
        if "must not also be an input" in str(stop.error):
            return [kernel_run.returns_argument(call)]
        raise
    found = [*kernel_run.write_breaches(run), *kernel_run.alias_breaches(run)]
    # torch has no fake form of an arbitrary object.
    traceable = not any(isinstance(value, torch.ScriptObject) for value in tree_leaves(call.values))
    result = run.result
    del run  # Its copies of the arguments may be large.
    if traceable:
        found += fake_breaches(call, result)
    # The rest runs the kernel with no guard around its arguments.
    if traceable and not any(each.code in (rules.STRAY_WRITE, rules.RESHAPE) for each in found):
        found += schema_breaches(call)
        found = found or list(_opcheck_breaches(call))
    return found


def _grown(call: FrozenCall) -> Finding:
    """Finds the resized argument on ordinary storages, since a guarded one can't grow."""
    tensors = call.tensors()
    args, kwargs = call.bind(tensors)
    with users_code():
        call.op(*args, **kwargs)
    sizes = {path: len(call.memory.storage(view)) for path, view in call.views.items()}
    path = max(sizes, key=lambda each: tensors[each].untyped_storage().nbytes() != sizes[each])
    return kernel_run.reshaping(call, path, f"it is resized to {list(tensors[path].shape)}")


def _opcheck_breaches(call: FrozenCall) -> Iterator[Finding]:
    """Asks opcheck about what it alone compares, such as a fake kernel's aliasing."""
    # It holds seven copies of the arguments at once.
    if is_composite(call.overload) or sum(map(len, call.memory.storages)) > _LARGEST_FOR_OPCHECK:
        return
    tests = ["test_schema", "test_faketensor"]
    for complaint in opcheck_complaints(call.overload, *call.bind(call.tensors()), tests):
        remedy = "Make the schema, the fake kernel and the real one agree on this."
        yield breach(call, rules.FAKE_LIES, "opcheck", f"fails opcheck: {complaint}", remedy)

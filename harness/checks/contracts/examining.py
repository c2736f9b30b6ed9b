"""All the contract checks of one call."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch

from harness._torch.moved import raise_if_moved
from harness._torch.ops.library import is_composite
from harness._torch.ops.running import opcheck_complaints
from harness._torch.pytree import tree_leaves
from harness.checks.contracts import effects, rules
from harness.checks.contracts.calls import FrozenCall
from harness.checks.contracts.fake_kernel import fake_breaches
from harness.checks.contracts.rules import breach
from harness.checks.contracts.schemas import schema_breaches
from harness.model.errors import first_line
from harness.model.findings import Finding

_LARGEST_FOR_OPCHECK = 1 << 28


class RefusedError(Exception):
    """The real kernel raised. The cause is chained."""


def examine(call: FrozenCall, under: effects.Under = nullcontext) -> list[Finding]:
    try:
        run = effects.KernelRun.of(call, under)
    except Exception as error:
        raise_if_moved(error)
        if "not resizable" in str(error) and call.views:
            return [_grown(call)]
        if "must not also be an input" in str(error):
            return [effects.returns_argument(call)]
        raise RefusedError(first_line(error)) from error
    found = [*effects.write_breaches(run), *effects.alias_breaches(run)]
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
    try:
        call.op(*args, **kwargs)
    except Exception as error:
        raise RefusedError(first_line(error)) from error
    sizes = {path: len(call.memory.storage(view)) for path, view in call.views.items()}
    path = max(sizes, key=lambda each: tensors[each].untyped_storage().nbytes() != sizes[each])
    return effects.reshaping(call, path, f"it is resized to {list(tensors[path].shape)}")


def _opcheck_breaches(call: FrozenCall) -> Iterator[Finding]:
    """Asks opcheck about what it alone compares, such as a fake kernel's aliasing."""
    # It holds seven copies of the arguments at once.
    if is_composite(call.op) or sum(map(len, call.memory.storages)) > _LARGEST_FOR_OPCHECK:
        return
    tests = ["test_schema", "test_faketensor"]
    for complaint in opcheck_complaints(call.op, *call.bind(call.tensors()), tests):
        remedy = "Make the schema, the fake kernel and the real one agree on this."
        yield breach(call, rules.FAKE_LIES, "opcheck", f"fails opcheck: {complaint}", remedy)

"""All the contract checks of one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from harness._torch.moved import raise_if_moved
from harness._torch.ops.library import is_composite
from harness._torch.ops.running import opcheck_complaints
from harness._torch.pytree import tree_leaves
from harness.checks.contracts.calls import FrozenCall
from harness.checks.contracts.effects import (
    Outcome,
    alias_breaches,
    breach,
    reshaping,
    returns_argument,
    write_breaches,
)
from harness.checks.contracts.fake_kernel import fake_breaches
from harness.checks.contracts.rules import Breach, Rule
from harness.checks.contracts.schemas import schema_breaches
from harness.model.errors import first_line

_LARGEST_FOR_OPCHECK = 1 << 28


class RefusedError(Exception):
    """The real kernel raised. The cause is chained."""


def examine(call: FrozenCall) -> list[Breach]:
    try:
        outcome = Outcome.of(call)
    except Exception as error:
        raise_if_moved(error)
        if "not resizable" in str(error) and call.views:
            return [_grown(call)]
        if "must not also be an input" in str(error):
            return [returns_argument(call)]
        raise RefusedError(first_line(error)) from error
    found = [*write_breaches(outcome), *alias_breaches(outcome)]
    # torch has no fake form of an arbitrary object.
    traceable = not any(isinstance(value, torch.ScriptObject) for value in tree_leaves(call.values))
    result = outcome.result
    del outcome  # Its copies of the arguments may be large.
    if traceable:
        found += fake_breaches(call, result)
    # The rest runs the kernel with no guard around its arguments.
    if traceable and not any(each.rule in (Rule.STRAY_WRITE, Rule.RESHAPE) for each in found):
        found += schema_breaches(call)
        found = found or list(_opcheck_breaches(call))
    return found


def distinct(breaches: Iterable[Breach]) -> list[Breach]:
    first: dict[object, Breach] = {}
    for each in breaches:
        first.setdefault(each.identity, each)
    return list(first.values())


def _grown(call: FrozenCall) -> Breach:
    """A guarded storage cannot grow, so this finds the argument on ordinary ones."""
    tensors = call.tensors()
    args, kwargs = call.bind(tensors)
    try:
        call.op(*args, **kwargs)
    except Exception as error:
        raise RefusedError(first_line(error)) from error
    sizes = {path: len(call.memory.storage(view)) for path, view in call.views.items()}
    path = max(sizes, key=lambda each: tensors[each].untyped_storage().nbytes() != sizes[each])
    return reshaping(call, path, f"it is resized to {list(tensors[path].shape)}")


def _opcheck_breaches(call: FrozenCall) -> Iterator[Breach]:
    """opcheck has the last word on what it alone compares, such as a fake kernel's aliasing."""
    # It holds seven copies of the arguments at once.
    if is_composite(call.op) or sum(map(len, call.memory.storages)) > _LARGEST_FOR_OPCHECK:
        return
    tests = ["test_schema", "test_faketensor"]
    for complaint in opcheck_complaints(call.op, *call.bind(call.tensors()), tests):
        remedy = "Make the schema, the fake kernel and the real one agree on this."
        yield breach(call, Rule.FAKE_LIES, "opcheck", f"fails opcheck: {complaint}", remedy)

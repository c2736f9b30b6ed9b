"""Reads what `pytest_harness_references` returns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from harness._torch.autograd import function_class
from harness._torch.ops.library import find_overloads, overloads_of
from harness.capture.function_op import qualified_name
from harness.compare.tolerance import Tolerance
from harness.model.errors import DeclarationError, did_you_mean

_HOOK = "pytest_harness_references"


class Reference(NamedTuple):
    function: Callable[..., Any] | None = None
    tolerance: object = None


def references_by_op(answers: Iterable[object], ops: Collection[str]) -> dict[str, Reference]:
    """Takes the hooks' answers, innermost first, and the names of the ops that are audited."""
    found: dict[str, Reference] = {}
    for answer in answers:
        if not isinstance(answer, Mapping):
            raise DeclarationError(
                f"{_HOOK} returns a mapping from op to reference; got {answer!r}."
            )
        for key, value in answer.items():
            is_pair = isinstance(value, tuple) and len(value) == len(Reference._fields)
            reference = Reference(*value) if is_pair else Reference(value)
            if not callable(reference.function):
                raise DeclarationError(
                    f"{_HOOK} gives {key!r} the reference {value!r}, which is no function."
                )
            Tolerance.parse(reference.tolerance)
            for name in _names(key, ops):
                found.setdefault(name, reference)
    return found


def _names(key: object, ops: Collection[str]) -> list[str]:
    if function := function_class(key):
        return [qualified_name(function)]
    if not isinstance(key, str):
        if overloads := overloads_of(key):
            return [each.name() for each in overloads]
        raise DeclarationError(
            f"{_HOOK} has the key {key!r}, which is no op, Function or name of one."
        )
    dotted = key.removeprefix("torch.ops.").replace("::", ".").removesuffix(".default")
    named = {each: each.replace("::", ".") for each in ops}
    whole = [
        x
        for x, name in named.items()
        if dotted == name or ("::" in x and name.startswith(f"{dotted}.") and "." in dotted)
    ]
    short = [each for each, name in named.items() if name.endswith(f".{dotted}")]
    if not (whole or len(short) == 1 or find_overloads(dotted)):
        what = "several ops" if short else "no op that the tests have loaded"
        raise DeclarationError(
            f"{_HOOK} names {key!r}, which is {what}.{did_you_mean(key, short or ops)}"
        )
    return whole or short

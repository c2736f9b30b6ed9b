"""`reference=`: holds one call of an op against a plain implementation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness._torch.ops.dispatching import EveryOp
from harness.capture.frozen_call import FrozenCall, Tensors
from harness.checks import reference as of_case
from harness.checks.contracts.rules import REFERENCE, Contracts
from harness.compare.agreement import Agreement, Side
from harness.compare.snapshot import Call
from harness.compare.tolerance import Tolerance
from harness.model.unchecked import Unchecked
from harness.subjects.op_call import Forward, random_cotangents


class ReferenceRefusesError(Exception):
    """The reference raised. The cause is chained."""


def check_reference(
    call: FrozenCall, reference: Callable[..., Any], tolerance: Tolerance, is_made_up: bool
) -> Contracts:
    found, own = Contracts(), Forward.of(call)
    if not _shared_roots(own, reference):
        found.unchecked += [of_case.no_gradients(call.name)] * bool(own.roots)
        call = replace(call, grads=())
    try:
        has_drawn = Forward.of(call, function=reference).has_drawn
    except Exception as error:
        raise ReferenceRefusesError from error
    roots = _shared_roots(own, reference)

    def side(name: str, function: Callable[..., Any] | None) -> Side:
        def cotangents(all_roots: Tensors) -> Tensors:
            return random_cotangents({path: all_roots[path] for path in roots})

        def run(mode: EveryOp) -> list[Call]:
            return [Forward.of(call, mode, function).record(call.views, cotangents)]

        return Side(name, run)

    sides = side("reference", reference), side("op", None)
    agreement = Agreement(
        *sides, tolerance, autocast=call.autocast_dtype, skips_overflow=is_made_up
    )
    others = list(agreement.disagreements())
    if others and has_drawn and own.has_drawn:
        return Contracts(
            [], [Unchecked(REFERENCE, f"{call.name} was not compared. {of_case.DRAWS}.")]
        )
    found.breaches += [
        of_case.difference(call.name, x, f"call: {call}", op=call.name) for x in others
    ]
    return Contracts(found.breaches, found.unchecked + agreement.unchecked)


def _shared_roots(own: Forward, reference: Callable[..., Any]) -> list[str]:
    """The results that have gradients on both sides."""
    if not own.roots:
        return []
    try:
        plain = Forward.of(own.call, function=reference)
        roots = {path: each for path, each in plain.roots.items() if path in own.roots}
        if roots:
            plain.backward(random_cotangents(roots))
    except Exception:  # One that goes through NumPy takes no tensors with a history.
        return []
    return list(roots)

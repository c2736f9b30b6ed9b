"""Lists the backward formulas of a case that are wrong in eager, where no mode could see it."""

import functools
from collections.abc import Callable
from typing import Any

from harness._torch.isolation import isolated
from harness._torch.ops.interception import Args, Kwargs, without_modes
from harness._torch.ops.library import is_composite, is_custom
from harness._torch.pytree import plain_tensors
from harness.capture.frozen_call import FrozenCall, would_differentiate
from harness.capture.op_calls import AnyOp, Detail, OpCalls, intercepting_calls
from harness.checks.contracts import rules
from harness.checks.contracts.derivative import MOST_ELEMENTS, check_derivative
from harness.checks.contracts.formula_rules import cotangent_breaches, may_have_formula
from harness.compare.leaves import is_under_test
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.execute.trials import Trial, run_trial
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import Forward


def doubtful_formulas(cell: Cell) -> list[Unchecked]:
    listed = []
    for call in _differentiated_calls(cell).take():
        if cell.consensus.is_shared:
            text = f"The backward formula of {call.name} is not checked on several ranks."
            listed.append(Unchecked("derivative", text))
            continue
        # The formula gets layouts that the case never gives it, and may not survive them.
        outcome = run_trial(Trial(functools.partial(_check, call, cell)))
        if outcome.reason:
            text = f"The backward formula of {call.name} was not checked: {outcome.reason}"
            listed.append(Unchecked("derivative", text))
        listed += [
            Unchecked(
                "derivative",
                f"{each.headline}. Eager has that too, so no mode fails. `audit` shows more; if it "
                f'is meant, say unsupported="{each.code}".',
            )
            for each in outcome.findings
        ]
    return listed


def _differentiated_calls(cell: Cell) -> OpCalls:
    """Collects the first such call of each op and each Function."""
    calls = OpCalls(Detail.OP)

    def around(op: AnyOp, args: Args, kwargs: Kwargs, proceed: Callable[[], Any], _: object) -> Any:
        is_small = sum(each.numel() for each in plain_tensors([args, kwargs])) <= MOST_ELEMENTS
        if is_small and would_differentiate(args, kwargs) and may_have_formula(op):
            with without_modes():
                calls.see(op, args, kwargs)
        return proceed()

    with intercepting_calls(
        lambda op: is_custom(op) and not is_composite(op), is_under_test, around
    ):
        try:
            cell.play_eager(cell.scenario.up_to(0), records=False)
        except PlayError:
            return OpCalls()  # Each mode says so.
    return calls


def _check(call: FrozenCall, cell: Cell) -> Outcome:
    found, declared = [], cell.spec.unsupported
    try:
        with isolated():
            call = call.writing(call.seen_writes())
            if not Forward.of(call).roots:
                return Outcome()
            if rules.DERIVATIVE not in declared:
                found += check_derivative(call, call.grads, is_brief=True).findings
            if rules.COTANGENT not in declared:
                others = cotangent_breaches(call, cell.spec.tolerance)
                found += [each for each in others if each.code == rules.COTANGENT]
    except UserCodeError as error:
        return Outcome.refused(error)
    return Outcome(found)

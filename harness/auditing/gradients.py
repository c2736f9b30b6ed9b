"""The eager checks of the given call's backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from harness.auditing.eager_trials import eager_trial
from harness.auditing.unsupported import BACKWARD, DECLARED, Unsupported
from harness.auditing.varied_calls import VariedCall, args_of
from harness.capture.backward import BackwardError, is_forward_only
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import formula_rules, rules
from harness.checks.contracts.derivative import check_derivative
from harness.checks.contracts.examining import examine
from harness.checks.contracts.rules import breach
from harness.compare.tolerance import Tolerance
from harness.compare.values import is_inexact
from harness.execute.trials import run_trial, run_trials
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.model.raising import UserCodeError
from harness.model.unchecked import Unchecked
from harness.subjects.eager_op_call import Forward, random_cotangents
from harness.variants.dtypes import DTYPES

_T = TypeVar("_T")


@dataclass
class GradientAudit:
    call: FrozenCall  # Afterwards its `grads` are those that the other checks can ask for.
    unsupported: Unsupported
    tolerance: Tolerance
    found: Outcome = field(default_factory=Outcome)
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    right: tuple[str, ...] = ()  # The paths whose gradients are the derivative.
    _guessed: list[str] = field(default_factory=list)  # Those that the call did not ask for.

    def differentiated(self) -> FrozenCall:
        """Returns the call with as many gradients as its formula gives."""
        given, self.call = self.call, replace(self.call, grads=())
        if not formula_rules.may_have_formula(given.op):
            return self.call
        if self.unsupported.covers(BACKWARD, []):
            self.skipped["the backward pass"] = DECLARED
            return self.call
        wanted = [path for path in given.views if not self.unsupported.covers(BACKWARD, [path])]
        outcome = self._run("the backward pass", given, lambda: _differentiate(given, wanted))
        outcome.findings = self._undeclared(outcome.findings)
        if outcome.value is None:
            self._take("the backward pass", outcome)
        else:
            self.call = replace(given, grads=outcome.value)
            self._guessed = [path for path in outcome.value if path not in given.grads]
            self.found.add(outcome)
        return self.call

    def run(self, is_repeatable: bool) -> None:
        call, any_layout = self.call, not self.unsupported.covers(rules.COTANGENT, [])
        if not call.grads:
            return
        steps = {"the backward pass": lambda: formula_rules.check_formula(call)}
        if is_repeatable and any_layout:
            others = formula_rules.cotangent_breaches
            steps["other incoming gradients"] = lambda: Outcome([*others(call, self.tolerance)])
        elif is_repeatable:
            self.skipped["other incoming gradients"] = DECLARED
        inner = formula_rules.inner_breaches
        steps["the ops of the backward pass"] = lambda: Outcome(inner(call, any_layout))
        trials = [eager_trial(call, task, f" in {title}") for title, task in steps.items()]
        for title, outcome in zip(steps, run_trials(trials), strict=True):
            self._take(title, outcome)
        if is_repeatable:
            self._derivative(call, self._guessed)
        # A formula that is wrong in any layout would only say so again in each variant.
        if {each.code for each in self.found.findings} & {rules.DEATH, rules.STRAY_WRITE}:
            self.call = replace(call, grads=())

    def _derivative(self, call: FrozenCall, guessed: list[str]) -> None:
        title = "the numerical derivative"
        paths = [
            path for path in call.grads if not self.unsupported.covers(rules.DERIVATIVE, [path])
        ]
        if len(paths) < len(call.grads):
            self.skipped[f"{title} of what is declared"] = DECLARED
        if not paths:
            return
        own = self._run(title, call, lambda: check_derivative(call, paths, guessed))
        if own.status is Status.PASSED and (wide := self._wide(call, paths, guessed)):
            vague = {each.subject for each in own.unchecked}
            own = Outcome(wide.findings, [each for each in wide.unchecked if each.subject in vague])
        self._take(title, own)
        if own.status is Status.PASSED:
            self.right = tuple(set(paths) - {each.subject for each in own.unchecked})

    def _wide(self, call: FrozenCall, paths: list[str], guessed: list[str]) -> Outcome | None:
        """The derivative in the widest dtype that the kernel takes, which shows finer errors."""
        for variant in DTYPES.variants(args := args_of(call)):
            twin, first = VariedCall.of(call, variant, args).call, variant.paths[0]
            is_wider = twin.views[first].dtype.itemsize > call.views[first].dtype.itemsize
            if is_wider and not self.unsupported.covers(DTYPES.word, variant.paths):

                def task(twin: FrozenCall = twin) -> Outcome:
                    if examine(twin):  # The variant in that dtype will say so.
                        return Outcome.refused("it breaks its contract")
                    return check_derivative(twin, paths, guessed)

                if not (outcome := run_trial(eager_trial(twin, task))).ending:
                    return outcome
        return None

    def _run(self, title: str, call: FrozenCall, task: Callable[[], Outcome[_T]]) -> Outcome[_T]:
        return run_trial(eager_trial(call, task, f" in {title}"))

    def _take(self, title: str, outcome: Outcome[Any]) -> None:
        if outcome.reason:
            self.skipped[title] = outcome.reason
            text = f"For {self.call.name}, {title} was not checked: {outcome.reason}"
            self.found.unchecked.append(Unchecked("gradient", text))
            return
        self.ran.append(title)
        self.found.add(Outcome(self._undeclared(outcome.findings), outcome.unchecked))

    def _undeclared(self, found: list[Finding]) -> list[Finding]:
        return [each for each in found if not self.unsupported.covers(each.code, [each.subject])]


def _differentiate(given: FrozenCall, wanted: list[str]) -> Outcome[tuple[str, ...]]:
    """Finds as many arguments as the formula has gradients for. It must give those asked for."""
    floats = [p for p in wanted if is_inexact(x := given.views[p].dtype) and x.itemsize > 1]
    asked = [path for path in given.grads if path in wanted]
    read = [path for path in floats if path not in given.mutated] or floats
    choices = [[path for path in wanted if path in (*asked, *read)], asked or read[:1]]
    found = Outcome()
    for grads in filter(None, choices):
        call = replace(given, grads=tuple(grads))
        try:
            if (forward := Forward.of(call)).roots:
                forward.backward(random_cotangents(forward.roots))
                return Outcome(value=call.grads)
            text = f"No result of {call.name} requires grad, so it has no gradient to check."
            found = Outcome([], [Unchecked("gradient", text)] if asked else [])
        except UserCodeError as error:
            text = f"The backward pass of {call.name} was not checked: with gradients that the"
            said = str(error)
            found = Outcome(
                [], [Unchecked("gradient", f"{text} call did not ask for, it raises {said}")]
            )
            if isinstance(error, BackwardError):
                fault = formula_rules.raised(call, error, rules.BACKWARD_RAISES)
                is_fault = asked or not _is_declined(error.error)
            else:
                headline = f"raises if an argument requires grad: {said}"
                fault, is_fault = breach(call, rules.NO_FORMULA, "", headline, ""), asked
            found = Outcome([fault]) if is_fault else found
    return Outcome(found.findings, found.unchecked, value=())


def _is_declined(error: BaseException) -> bool:
    return formula_rules.is_on_purpose(error) or is_forward_only(error)

"""The eager checks of the given call's backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from harness.auditing import eager_trials
from harness.auditing.arguments import DTYPES, other_dtypes
from harness.auditing.unsupported import BACKWARD, DECLARED, Unsupported
from harness.capture.backward import is_forward_only
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import formula_rules, rules
from harness.checks.contracts.derivative import check_derivative
from harness.checks.contracts.examining import RefusedError, examine
from harness.checks.contracts.rules import Contracts, breach
from harness.compare.tolerance import Tolerance
from harness.compare.values import is_inexact
from harness.execute.executor import Died, Unsent
from harness.model.errors import first_line
from harness.model.unchecked import Unchecked
from harness.subjects.op_call import FormulaError, Forward, random_cotangents


@dataclass
class GradientAudit:
    call: FrozenCall  # Afterwards its `grads` are those that the other checks can ask for.
    unsupported: Unsupported
    tolerance: Tolerance
    is_repeatable: bool
    found: Contracts = field(default_factory=Contracts)
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    right: tuple[str, ...] = ()  # The paths whose gradients are the derivative.

    def run(self) -> None:
        given, self.call = self.call, replace(self.call, grads=())
        if not formula_rules.may_have_formula(given.op):
            return
        if self.unsupported.covers(BACKWARD, []):
            self.skipped["the backward pass"] = DECLARED
            return
        wanted = [path for path in given.views if not self.unsupported.covers(BACKWARD, [path])]
        answer = eager_trials.run_apart(given, lambda: _differentiate(given, wanted))
        if not isinstance(answer, tuple):
            self._take("the backward pass", answer)
            return
        call = replace(given, grads=answer[0])
        self.found.add(answer[1])
        if call.grads:
            self._check(call, [path for path in call.grads if path not in given.grads])

    def _check(self, call: FrozenCall, guessed: list[str]) -> None:
        any_layout = not self.unsupported.covers(rules.COTANGENT, [])
        self._step(
            "the backward pass", call, lambda: Contracts([*formula_rules.formula_breaches(call)])
        )
        if self.is_repeatable:
            self._derivative(call, guessed)
            if not any_layout:
                self.skipped["other incoming gradients"] = DECLARED
            else:
                others = formula_rules.cotangent_breaches
                self._step(
                    "other incoming gradients",
                    call,
                    lambda: Contracts([*others(call, self.tolerance)]),
                )
        inner = formula_rules.inner_breaches
        self._step("the ops of the backward pass", call, lambda: Contracts(inner(call, any_layout)))
        # A formula that is wrong in any layout would only say so again in each variant.
        if not {each.code for each in self.found.breaches} & {rules.DEATH, rules.STRAY_WRITE}:
            self.call = call

    def _derivative(self, call: FrozenCall, guessed: list[str]) -> None:
        title = "the numerical derivative"
        paths = [
            path for path in call.grads if not self.unsupported.covers(rules.DERIVATIVE, [path])
        ]
        if len(paths) < len(call.grads):
            self.skipped[f"{title} of what is declared"] = DECLARED
        if not paths:
            return
        own = eager_trials.run_apart(
            call, lambda: _guarded(lambda: check_derivative(call, paths, guessed))
        )
        if (
            isinstance(own, Contracts)
            and not own.breaches
            and (wide := self._wide(call, paths, guessed))
        ):
            vague = {each.subject for each in own.unchecked}
            own = Contracts(
                wide.breaches, [each for each in wide.unchecked if each.subject in vague]
            )
        self._take(title, own)
        if isinstance(own, Contracts) and not own.breaches:
            self.right = tuple(set(paths) - {each.subject for each in own.unchecked})

    def _wide(self, call: FrozenCall, paths: list[str], guessed: list[str]) -> Contracts | None:
        """The derivative in the widest dtype that the kernel takes, which shows finer errors."""
        for guess in other_dtypes(call):
            twin, first = guess.call, guess.paths[0]
            is_wider = twin.views[first].dtype.itemsize > call.views[first].dtype.itemsize
            if is_wider and not self.unsupported.covers(DTYPES, guess.paths):

                def task(twin: FrozenCall = twin) -> Contracts | None:
                    return None if examine(twin) else check_derivative(twin, paths, guessed)

                if isinstance(
                    answer := eager_trials.run_apart(twin, lambda: _guarded(task)), Contracts
                ):
                    return answer
        return None

    def _step(self, title: str, call: FrozenCall, task: Callable[[], Contracts]) -> None:
        self._take(title, eager_trials.run_apart(call, lambda: _guarded(task)))

    def _take(self, title: str, answer: Contracts | eager_trials.Refusal | Died | None) -> None:
        if isinstance(answer, eager_trials.Refusal | Unsent):
            why = self.skipped[title] = answer.how if isinstance(answer, Unsent) else answer.reason
            text = f"For {self.call.name}, {title} was not checked: {why}"
            self.found.unchecked.append(Unchecked("gradient", text))
        elif isinstance(answer, Died):
            self.found.breaches.append(eager_trials.death(self.call, answer, f" in {title}"))
        elif answer:
            self.ran.append(title)
            kept = [x for x in answer.breaches if not self.unsupported.covers(x.code, [x.subject])]
            self.found.add(Contracts(kept, answer.unchecked))


def _guarded(task: Callable[[], Contracts | None]) -> Contracts | None:
    try:
        return task()
    except Exception as error:
        raise RefusedError(first_line(error.__cause__ or error)) from error


def _differentiate(given: FrozenCall, wanted: list[str]) -> tuple[tuple[str, ...], Contracts]:
    """As many arguments as the formula has gradients for. It must give those that were asked."""
    floats = [p for p in wanted if is_inexact(x := given.views[p].dtype) and x.itemsize > 1]
    asked = [path for path in given.grads if path in wanted]
    read = [path for path in floats if path not in given.mutated] or floats
    choices = [[path for path in wanted if path in (*asked, *read)], asked or read[:1]]
    found = Contracts()
    for grads in filter(None, choices):
        call = replace(given, grads=tuple(grads))
        try:
            if (forward := Forward.of(call)).roots:
                forward.backward(random_cotangents(forward.roots))
                return call.grads, Contracts()
            text = f"No result of {call.name} requires grad, so it has no gradient to check."
            found = Contracts([], [Unchecked("gradient", text)] * bool(asked))
        except Exception as error:
            text = f"The backward pass of {call.name} was not checked: with gradients that the"
            said = first_line(error.__cause__ or error)
            found = Contracts(
                [], [Unchecked("gradient", f"{text} call did not ask for, it raises {said}")]
            )
            if isinstance(error, FormulaError):
                fault = formula_rules.raised(call, error, rules.BACKWARD_RAISES)
                is_fault = asked or not _is_declined(error.__cause__ or error)
            else:
                headline = f"raises if an argument requires grad: {said}"
                fault, is_fault = breach(call, rules.NO_FORMULA, "", headline, ""), asked
            found = Contracts([fault]) if is_fault else found
    return (), found


def _is_declined(error: BaseException) -> bool:
    return formula_rules.is_on_purpose(error) or is_forward_only(error)

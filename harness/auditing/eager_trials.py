"""The eager checks of one call, each as a task that may take its process down."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from harness._torch.devices import is_poisoned
from harness._torch.isolation import isolated
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.triton.interpreter import has_launched, interpreting_triton
from harness.auditing.arguments import DTYPES
from harness.auditing.guess import Guess, listed
from harness.auditing.layouts import PIECES
from harness.auditing.reference import ReferenceRefusesError, check_reference
from harness.auditing.tails import tail_breaches
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import formula_rules, rules
from harness.checks.contracts.derivative import check_derivative
from harness.checks.contracts.examining import RefusedError, examine
from harness.checks.contracts.rules import Contracts, breach
from harness.compare.agreement import Agreement
from harness.compare.snapshot import GRADIENT, unstable_bytes
from harness.compare.tolerance import Tolerance
from harness.execute import safest_executor
from harness.execute.executor import Died
from harness.model.errors import first_line
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked
from harness.subjects.op_call import FormulaError, Forward, random_cotangents, side_of

_T = TypeVar("_T")


@dataclass(frozen=True)
class Refusal:
    """Why a trial says nothing of the op."""

    reason: str
    needs_gpu: bool = False


def run_here(call: FrozenCall, task: Callable[[], _T]) -> _T | Refusal:
    with (
        isolated(),
        torch.compiler.set_stance("force_eager"),
        interpreting_triton(call.device) as triton,
    ):
        answer: _T | Refusal
        warnings.simplefilter("ignore")  # Each of dozens of calls would repeat them.
        try:
            answer = task()
        except RefusedError as error:
            answer = Refusal(str(error))
    if triton.unsound:
        return Refusal(f"{triton.unsound}, so this needs a GPU", needs_gpu=True)
    if isinstance(answer, Contracts):
        answer.breaches += map(rules.triton_overrun, sorted(triton.overruns))
    return answer


def run_apart(call: FrozenCall, task: Callable[[], _T]) -> _T | Refusal | Died:
    return safest_executor().run(lambda: run_here(call, task))


@dataclass(frozen=True)
class Examined:
    breaches: list[Finding]
    written: list[str]  # The arguments that a function is seen to write.
    is_interpreted: bool  # Whether it launches Triton kernels on the CPU.
    traced_ops: int  # How many a compiler would see.


def examine_given(call: FrozenCall) -> Examined:
    try:
        written = call.seen_writes()
    except Exception as error:
        raise RefusedError(first_line(error)) from error
    call = call.writing(written)
    found = examine(call)
    if not {each.code for each in found} & rules.CORRUPTING:
        with suppress(Exception):  # torch refuses `out=` with gradients by itself.
            found += formula_rules.missing_formula(call)
    return Examined(found, written, has_launched(), _traced_ops(call))


def _traced_ops(call: FrozenCall) -> int:
    if not isinstance(call.op, FunctionOp):
        return 1
    count = 0

    def around(made: Dispatched) -> object:
        nonlocal count
        before, result = count, made.run(made.args, made.kwargs)
        count = before + 1  # Without those inside a kernel.
        return result

    with suppress(Exception):  # The other checks say why.
        Forward.of(call, EveryOp(around))
    return count


def is_repeatable(call: FrozenCall, tolerance: Tolerance) -> bool:
    call = replace(call, grads=())
    sides = side_of(call, "first"), side_of(call, "second")
    try:
        if not unstable_bytes([side.calls[0].after for side in sides]):
            return True
        agreement = Agreement(*sides, tolerance)
        return not (any(agreement.disagreements()) or agreement.unchecked)
    except Exception:
        return False


@dataclass(frozen=True)
class VariantTrial:
    given: FrozenCall
    variant: FrozenCall
    word: str
    paths: Sequence[str]  # Of the arguments that differ.
    guess: Guess | None  # None for another layout.
    tolerance: Tolerance
    is_repeatable: bool
    reference: Callable[..., Any] | None
    derivatives: tuple[str, ...]  # The paths whose gradients were right in the given call.

    @property
    def subject(self) -> str:
        return "each argument" if self.word == PIECES else listed(self.paths)

    @property
    def title(self) -> str:
        if self.guess:
            return self.guess.title
        return "pieces of one buffer" if self.word == PIECES else f"{self.word} {self.subject}"

    def __call__(self) -> Contracts:
        found, guess = Contracts(examine(self.variant)), self.guess
        codes = {each.code for each in found.breaches}
        if guess and codes & {*rules.OUT_OF_BOUNDS, rules.RESHAPE, rules.FAKE_REFUSES}:
            return found
        try:
            call = self._differentiable(found)
            if self.is_repeatable:
                self._check_values(call, found)
        except Exception as error:
            if not found.breaches:
                raise RefusedError(first_line(error.__cause__ or error)) from error
        return found

    def _differentiable(self, found: Contracts) -> FrozenCall:
        """The variant, without gradients if its backward pass raises."""
        call, guess = self.variant, self.guess
        try:
            if call.grads and (forward := Forward.of(call)).roots:
                forward.backward(random_cotangents(forward.roots))
                found.breaches += formula_rules.inner_breaches(call, in_any_layout=False)
                return call
        except FormulaError as error:
            is_excused = guess and (guess.word == DTYPES or not guess.is_surely_valid)
            if not (is_excused or formula_rules.is_on_purpose(error.__cause__ or error)):
                found.breaches.append(formula_rules.raised(call, error, rules.BACKWARD_RAISES))
        return replace(call, grads=())

    def _check_values(self, call: FrozenCall, found: Contracts) -> None:
        guess, said = self.guess, len(found.breaches)
        found.breaches += tail_breaches(self.given, guess) if guess else self._other_values(call)
        if self.reference and len(found.breaches) == said:
            try:
                found.add(check_reference(call, self.reference, self.tolerance, bool(guess)))
            except ReferenceRefusesError:
                text = f"The reference refuses some variants that {call.name} takes."
                found.unchecked.append(Unchecked(rules.REFERENCE, text))
        if guess and guess.is_surely_valid and call.grads and len(found.breaches) == said:
            found.breaches += check_derivative(call, self.derivatives, is_brief=True).breaches

    def _other_values(self, call: FrozenCall) -> Iterator[Finding]:
        given = replace(self.given, grads=call.grads)
        if Forward.of(given).has_drawn:  # Random numbers are dealt out in the order of memory.
            return
        sides = side_of(given, "as given"), side_of(call, "in this layout")
        if others := list(Agreement(*sides, self.tolerance).disagreements()):
            what = "gradients" if all(x.path.endswith(GRADIENT) for x in others) else "results"
            yield breach(
                call,
                rules.LAYOUT,
                self.subject,
                f"silently gives other {what} when {self.subject} has the same values in another "
                "layout",
                "Follow the strides and the offset, call .contiguous() on what is only read, or "
                "refuse such arguments, as with TORCH_CHECK(x.is_contiguous()).",
                f"In eager, {'; '.join(map(str, others[:3]))}.",
            )


def run_series(trials: Sequence[VariantTrial]) -> list[Contracts | Refusal | Died]:
    """Runs the trials in one process, and takes a new one after any that may have harmed it."""

    def until_harm(some: Sequence[VariantTrial]) -> list[Contracts | Refusal | Died]:
        answers: list[Contracts | Refusal | Died] = []
        for trial in some:
            answers.append(answer := run_here(trial.variant, trial))
            is_wild = trial.guess and not trial.guess.is_surely_valid
            if is_wild or (isinstance(answer, Contracts) and answer.breaches) or is_poisoned():
                break
        return answers

    answers: list[Contracts | Refusal | Died] = []
    most = len(trials)
    while rest := trials[len(answers) :][:most]:
        done = safest_executor().run(functools.partial(until_harm, rest))
        if isinstance(done, Died) and len(rest) > 1:
            most = 1  # To see which it was.
        else:
            answers += [done] if isinstance(done, Died) else done
    return answers


def death(call: FrozenCall, died: Died, where: str = "") -> Finding:
    remedy = "Check the arguments, and raise for those that the kernel cannot handle."
    return breach(call, rules.DEATH, where, f"takes its process down{where}: it {died.how}", remedy)

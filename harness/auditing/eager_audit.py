"""The eager half of an audit: the call, its backward pass and each variant."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.auditing import arguments, eager_trials, shapes, vmap
from harness.auditing.eager_trials import Refusal, VariantTrial, run_apart
from harness.auditing.gradients import GradientAudit
from harness.auditing.guess import Guess
from harness.auditing.layouts import LAYOUT_WORDS, PIECES, movable, relaid
from harness.auditing.reference import ReferenceRefusesError, check_reference
from harness.auditing.unsupported import BACKWARD, DECLARED, Unsupported
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.checks.contracts import rules
from harness.checks.contracts.rules import Contracts, distinct
from harness.checks.reference import reference_raised
from harness.compare.tolerance import Tolerance
from harness.execute import safest_executor
from harness.execute.executor import Died, Unsent
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked

_MOST_PER_LIST = 2
_MOST_BYTES_AT_ONCE = 1 << 27  # Of the variants' arguments.
_COMPILED = (shapes.SIZES, shapes.INNER_SIZES, shapes.RANKS)
# By the code of a finding, the word that declares it.
_DECLARED_BY = {
    **{word: word for word in rules.DECLARABLE},
    **dict.fromkeys([rules.NO_FORMULA, rules.BACKWARD_RAISES, rules.MISFIT], BACKWARD),
    **dict.fromkeys([rules.MISSING, rules.NEEDS], rules.COTANGENT),
}


@dataclass
class EagerAudit:
    call: FrozenCall
    unsupported: Unsupported
    tolerance: Tolerance
    reference: Callable[..., Any] | None = None
    breaches: list[Finding] = field(default_factory=list)  # In the call as it was given.
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    # Of its backward pass, its reference and its vmap rule, none of which forbids compiling it.
    others: Contracts = field(default_factory=Contracts)
    # What the op took without a fault:
    layouts: dict[str, list[str]] = field(default_factory=dict)  # By word, the tensors' paths.
    guesses: list[Guess] = field(default_factory=list)
    is_repeatable: bool = True
    unsent: str = ""  # Why nothing but the given call can be run.
    needs_gpu: bool = False  # Even the given call.
    traced_ops: int = 1
    _is_interpreted: bool = False
    _derivatives: tuple[str, ...] = ()
    _in_variants: list[tuple[Finding, str, str]] = field(default_factory=list)  # Title and word.

    def plain(self) -> str:
        """Examines the call as it was given. Returns why it is no valid call, if it is not."""
        call = self.call
        if self.unsupported.covers(BACKWARD, []):
            call = replace(call, grads=())
        found = run_apart(call, lambda: eager_trials.examine_given(call))
        # A new process has imported the op's module, but knows nothing of what ran since.
        if isinstance(found, Unsent | Refusal) and not safest_executor().copies_process:
            # It is the user's own call, so it can run here.
            there, found = (
                found,
                eager_trials.run_here(call, lambda: eager_trials.examine_given(call)),
            )
            reason = "It needs a process of its own, and there it raised"
            self.unsent = there.how if isinstance(there, Unsent) else f"{reason} {there.reason}"
        if isinstance(found, Died):
            return f"its process {found.how}"
        if isinstance(found, Refusal):
            self.needs_gpu = found.needs_gpu
            return found.reason if found.needs_gpu else f"it raised {found.reason}"
        self.call, breaches = call.writing(found.written), found.breaches
        self._is_interpreted, self.traced_ops = found.is_interpreted, found.traced_ops
        self.others.breaches += [each for each in breaches if each.code == rules.NO_FORMULA]
        self.breaches += [each for each in breaches if each.code != rules.NO_FORMULA]
        self.ran.append("the call as given")
        return ""

    def beyond_the_contract(self) -> None:
        """The given call's backward pass, its reference and its vmap rule."""
        call, tolerance = self.call, self.tolerance
        self.is_repeatable = (
            run_apart(call, lambda: eager_trials.is_repeatable(call, tolerance)) is True
        )
        gradients = GradientAudit(call, self.unsupported, tolerance, self.is_repeatable)
        gradients.run()
        self.call, self._derivatives = gradients.call, gradients.right
        self.others.add(gradients.found)
        self.ran += gradients.ran
        self.skipped |= gradients.skipped
        if reference := self.reference:
            differentiated = self.call
            if not self._take(
                "the reference", lambda: _against(differentiated, reference, tolerance)
            ):
                self.reference = None  # Each variant would say the same.
        if vmap.has_rule(call):
            if self.unsupported.covers(rules.VMAP, []):
                self.skipped["vmap"] = DECLARED
            elif self.is_repeatable:
                self._take("vmap", lambda: vmap.check_vmap(call, tolerance))

    def _take(self, title: str, task: Callable[[], Contracts]) -> bool:
        answer = run_apart(self.call, task)
        if isinstance(answer, Refusal | Unsent):
            why = self.skipped[title] = answer.how if isinstance(answer, Unsent) else answer.reason
            text = f"{self.call.name} was not checked with {title}: {why}"
            self.others.unchecked.append(Unchecked("variant", text))
            return False
        if isinstance(answer, Died):
            answer = Contracts([eager_trials.death(self.call, answer, f" with {title}")])
        self.ran.append(title)
        self.others.add(answer)
        return not answer.breaches

    def variants(self) -> None:
        pending = filter(self._is_undeclared, self._trials())
        at_once = max(_MOST_BYTES_AT_ONCE // max(sum(map(len, self.call.memory.storages)), 1), 1)
        while batch := list(itertools.islice(pending, at_once)):
            for trial, answer in zip(batch, eager_trials.run_series(batch), strict=True):
                if not self._passes(trial, answer):
                    continue
                if not trial.guess:
                    self.layouts.setdefault(trial.word, []).extend(trial.paths)
                # One that is not surely valid may read memory that differs from run to run.
                elif trial.guess.is_surely_valid and trial.word in _COMPILED:
                    self.guesses.append(trial.guess)

    def _is_undeclared(self, trial: VariantTrial) -> bool:
        if is_declared := self.unsupported.covers(trial.word, trial.paths):
            self.skipped[trial.title] = DECLARED
        return not is_declared

    def _trials(self) -> Iterator[VariantTrial]:
        call, paths = self.call, _sample(movable(self.call))
        checks = self.tolerance, self.is_repeatable, self.reference, self._derivatives
        # One tensor at a time, so that one which is refused does not hide the others.
        for word, chosen in [
            *((word, [path]) for word in LAYOUT_WORDS for path in paths),
            (PIECES, [path for path in paths if not self.unsupported.covers(PIECES, [path])]),
        ]:
            if variant := relaid(call, word, chosen):
                yield VariantTrial(call, variant, word, chosen, None, *checks)
        for guess in (*shapes.guesses(call, self._is_interpreted), *arguments.guesses(call)):
            yield VariantTrial(call, guess.call, guess.word, guess.paths, guess, *checks)

    def _passes(self, trial: VariantTrial, answer: Contracts | Refusal | Died) -> bool:
        title, word = trial.title, trial.word
        if isinstance(answer, Unsent):
            self.unsent, answer = answer.how, Refusal(answer.how)
        if isinstance(answer, Died):
            answer = Contracts([eager_trials.death(trial.variant, answer)])
        if isinstance(answer, Contracts) and (excuse := _excuse(answer.breaches, trial.guess)):
            answer = Refusal(excuse)
        if isinstance(answer, Refusal):
            self.skipped[title] = answer.reason
            return False
        self.ran.append(title)
        self.others.unchecked += [each for each in answer.unchecked if each.code == rules.REFERENCE]
        known = {each.identity for each in self.others.breaches}
        found = [
            x for x in answer.breaches if x.code != rules.FAKE_REFUSES and x.identity not in known
        ]
        self._in_variants += [(each, title, word) for each in found]
        return not found

    def faults(self, declaration: Callable[[Sequence[str]], str]) -> Iterator[Finding]:
        """Each fault once, with all the variants that show it, and how to declare it."""
        yield from self.breaches
        for each in self.others.breaches:
            word = _DECLARED_BY.get(each.code)
            hint = f" If that is meant, declare it: {declaration([word])}." if word else ""
            yield replace(each, remedy=(each.remedy + hint).strip())
        for first in distinct(each for each, _, _ in self._in_variants):
            alike = [entry for entry in self._in_variants if entry[0].identity == first.identity]
            titles = "; ".join(title for _, title, _ in alike)
            words = list(dict.fromkeys(word for _, _, word in alike))
            hint = f" If the op is not meant to take these, declare them: {declaration(words)}."
            details = [f"seen with: {titles}", *first.details]
            yield replace(first, details=details, remedy=first.remedy + hint)


def _against(call: FrozenCall, reference: Callable[..., Any], tolerance: Tolerance) -> Contracts:
    try:
        return check_reference(call, reference, tolerance, is_made_up=False)
    except ReferenceRefusesError as error:
        return Contracts([reference_raised(error.__cause__ or error)])


def _sample(paths: list[str]) -> list[str]:
    """The tensors to vary. A list's first ones stand for the rest."""
    taken: dict[str, list[str]] = {}
    for path in paths:
        taken.setdefault(argument_of(path), []).append(path)
    return [path for each in taken.values() for path in each[:_MOST_PER_LIST]]


def _excuse(found: list[Finding], guess: Guess | None) -> str:
    """Why these breaches are no fault of the op, if so."""
    codes = {each.code for each in found}
    if rules.FAKE_REFUSES in codes and (guess or len(codes) == 1):
        return next(each.headline for each in found if each.code == rules.FAKE_REFUSES)
    if guess and not guess.is_surely_valid and codes & {*rules.OUT_OF_BOUNDS, rules.RESHAPE}:
        return f"the arguments may not fit together: {found[0].headline}"
    return ""

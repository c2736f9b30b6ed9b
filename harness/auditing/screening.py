"""The eager half of an audit: each variant of the call against the op's contract."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from harness._torch.isolation import generator_states, isolated, seed
from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.auditing.layouts import PIECES, movable, relaid
from harness.auditing.shapes import Guess, guesses
from harness.auditing.unsupported import Unsupported
from harness.checks.contracts import rules
from harness.checks.contracts.calls import FrozenCall, argument_of
from harness.checks.contracts.effects import KernelRun
from harness.checks.contracts.examining import RefusedError, examine
from harness.checks.contracts.rules import breach, distinct
from harness.compare.calls import Comparison
from harness.compare.elements import ROUNDING
from harness.compare.reruns import Reruns
from harness.compare.snapshot import Call, Snapshot
from harness.compare.tolerance import Tolerance
from harness.engine.executors import safest_executor
from harness.engine.executors.executor import Died, Unsent
from harness.engine.layouts import LAYOUTS
from harness.model.errors import first_line
from harness.model.findings import Finding

_DECLARED = "declared unsupported"
_MOST_PER_LIST = 2


@dataclass
class Screening:
    call: FrozenCall
    unsupported: Unsupported
    tolerance: Tolerance
    breaches: list[Finding] = field(default_factory=list)  # In the call as it was given.
    ran: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    # What the op took without a fault:
    layouts: dict[str, list[str]] = field(default_factory=dict)  # By word, the tensors' paths.
    shapes: list[Guess] = field(default_factory=list)
    is_repeatable: bool = True
    unsent: str = ""  # Why nothing but the given call can be run.
    _in_variants: list[tuple[Finding, str, str]] = field(default_factory=list)  # Title and word.

    def plain(self) -> str:
        """Examines the call as it was given. Returns why it is no valid call, if it is not."""
        found = safest_executor().run(lambda: _examined(self.call))
        # A new process has imported the op's module, but knows nothing of what ran since.
        if isinstance(found, Unsent | str) and not safest_executor().copies_process:
            there, found = found, _examined(self.call)  # The user's own call, so it can run here.
            reason = f"It needs a process of its own, and there it raised {there}"
            self.unsent = there.how if isinstance(there, Unsent) else reason
        if isinstance(found, Died):
            return f"its process {found.how}"
        if isinstance(found, str):
            return f"it raised {found}"
        self.breaches += found
        self.ran.append("the call as given")
        return ""

    def variants(self) -> None:
        answer = safest_executor().run(lambda: _is_repeatable(self.call, self.tolerance))
        self.is_repeatable = answer is True
        paths = _sample(movable(self.call))
        # One tensor at a time, so that one which is refused does not hide the others.
        for word, chosen in [
            *((word, [path]) for word in LAYOUTS for path in paths),
            (PIECES, [path for path in paths if not self.unsupported.covers(PIECES, [path])]),
        ]:
            moved = "each argument" if word == PIECES else f"`{chosen[0]}`"
            title = "pieces of one buffer" if word == PIECES else f"{word} {moved}"
            if (variant := relaid(self.call, word, chosen)) is None:
                continue
            if self.unsupported.covers(word, chosen):
                self.skipped[title] = _DECLARED
            elif self._passes(title, word, variant, moved, None):
                self.layouts.setdefault(word, []).extend(chosen)
        for guess in guesses(self.call):
            views = self.call.views
            changed = [p for p, new in guess.call.views.items() if new.shape != views[p].shape]
            if self.unsupported.covers(guess.word, changed):
                self.skipped[guess.title] = _DECLARED
            elif self._passes(guess.title, guess.word, guess.call, guess.tensors, guess):
                self.shapes.append(guess)

    def _passes(
        self, title: str, word: str, variant: FrozenCall, moved: str, guess: Guess | None
    ) -> bool:
        def trial() -> list[Finding] | str:
            found = _examined(variant)
            if guess or not self.is_repeatable or isinstance(found, str):
                return found
            try:
                return found + list(_other_values(self.call, variant, moved, self.tolerance))
            except Exception as error:
                return found or first_line(error)

        answer = safest_executor().run(trial)
        if isinstance(answer, Unsent):
            answer = self.unsent = answer.how
        found = [_death(variant, answer)] if isinstance(answer, Died) else answer
        if not isinstance(found, str):
            found = _excuse(found, guess) or found
        if isinstance(found, str):
            self.skipped[title] = found
            return False
        self.ran.append(title)
        found = [each for each in found if each.code != rules.FAKE_REFUSES]
        self._in_variants += [(each, title, word) for each in found]
        return not found

    def faults(self) -> Iterator[Finding]:
        """Each fault once, with all the variants that show it."""
        yield from self.breaches
        for first in distinct(each for each, _, _ in self._in_variants):
            alike = [entry for entry in self._in_variants if entry[0].identity == first.identity]
            titles = "; ".join(title for _, title, _ in alike)
            words = list(dict.fromkeys(word for _, _, word in alike))
            hint = f" If the op is not meant to take these, declare them: unsupported={words}."
            details = [f"seen with: {titles}", *first.details]
            yield replace(first, details=details, remedy=first.remedy + hint)


def _sample(paths: list[str]) -> list[str]:
    """The tensors to vary. A list's first ones stand for the rest."""
    taken: dict[str, list[str]] = {}
    for path in paths:
        taken.setdefault(argument_of(path), []).append(path)
    return [path for each in taken.values() for path in each[:_MOST_PER_LIST]]


def _examined(call: FrozenCall) -> list[Finding] | str:
    try:
        with isolated():
            return examine(call)
    except RefusedError as error:
        return str(error)


def _excuse(found: list[Finding], guess: Guess | None) -> str:
    """Why these breaches are no fault of the op, if so."""
    codes = {each.code for each in found}
    if rules.FAKE_REFUSES in codes and (guess or len(codes) == 1):
        return next(each.headline for each in found if each.code == rules.FAKE_REFUSES)
    if guess and not guess.is_surely_valid and codes & {*rules.OUT_OF_BOUNDS, rules.RESHAPE}:
        return f"the arguments may not fit together: {found[0].headline}"
    return ""


def _death(variant: FrozenCall, died: Died) -> Finding:
    remedy = "Check the arguments, and raise for those that the kernel cannot handle."
    return breach(variant, rules.DEATH, "", f"takes its process down: it {died.how}", remedy)


def results_of(call: FrozenCall) -> tuple[Call, bool]:
    """What the call writes and returns, and whether it drew random numbers."""
    with isolated():
        seed(0)
        states = generator_states()
        run = KernelRun.of(call, lambda _: EveryOp(fill=fill_with_zeros))
        return _results(run), generator_states() != states


def _results(run: KernelRun) -> Call:
    results = run.returned
    for path in run.call.mutated:
        results[f"{path} (the argument)" if path in results else path] = run.tensors[path]
    return Call(Snapshot(), Snapshot.of(results.items()), set(results))


def _is_repeatable(call: FrozenCall, tolerance: Tolerance) -> bool:
    try:
        return not any(_differences(call, results_of(call)[0], results_of(call)[0], tolerance))
    except Exception:
        return False


def _differences(
    call: FrozenCall, expected: Call, actual: Call, tolerance: Tolerance
) -> Iterator[str]:
    def rerun(mode: EveryOp) -> list[Call]:
        tensors = call.tensors()
        args, kwargs = call.bind(tensors)
        with isolated(), torch.no_grad():
            seed(0)
            with mode:
                result = call.op(*args, **kwargs)
        return [_results(KernelRun(call, tensors, {}, set(), result))]

    # Another layout may well mean other strides, and another order of summation.
    for each in Comparison(expected, actual, tolerance, Reruns([expected], rerun)).run().found:
        if each.kind != "aliasing" and each.code not in ("strides", ROUNDING):
            yield each.headline


def _other_values(
    call: FrozenCall, variant: FrozenCall, subject: str, tolerance: Tolerance
) -> Iterator[Finding]:
    (expected, drew), (actual, _) = results_of(call), results_of(variant)
    # Random numbers are dealt out in the order of memory.
    if not drew and (differences := list(_differences(call, expected, actual, tolerance))):
        yield breach(
            variant,
            rules.LAYOUT,
            subject,
            f"silently gives other results when {subject} has the same values in another layout",
            "Follow the strides and the offset, call .contiguous() on what is only read, or "
            "refuse such arguments, as with TORCH_CHECK(x.is_contiguous()).",
            f"In eager, {'; '.join(differences[:3])}.",
        )

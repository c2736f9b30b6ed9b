"""`run_trials`: runs tasks that may take their process down, and gives each an `Outcome`."""

import functools
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import IO, Any, Generic, TypeVar

from harness._torch.devices import is_poisoned
from harness.execute.choosing import safest_executor
from harness.execute.endings import Died, Unsent
from harness.execute.executor import TIMEOUT, Executor
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status, attempt
from harness.model.raising import InternalError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Trial(Generic[_T]):
    task: Callable[[], Outcome[_T]]
    # Gets words such as "was killed by SIGSEGV". Without it, a death is a reason and no finding.
    if_it_dies: Callable[[str], Finding] | None = None
    may_harm: bool = False  # Whether it may corrupt memory and not notice.


def run_trial(
    trial: Trial[_T], executor: Executor | None = None, timeout: int = TIMEOUT
) -> Outcome[_T]:
    return next(run_trials([trial], executor, timeout))


def run_trials(
    trials: Sequence[Trial[_T]], executor: Executor | None = None, timeout: int = TIMEOUT
) -> Iterator[Outcome[_T]]:
    """Yields each trial's outcome. An internal error of one is raised here.

    They share a process until one has findings or dies. That one is run again if another may have
    caused it.
    """
    executor, done, most = executor or safest_executor(), 0, len(trials)
    while rest := trials[done:][:most]:
        keeps_log = executor.isolates and executor.copies_process and len(rest) > 1
        with tempfile.TemporaryFile(buffering=0) if keeps_log else nullcontext() as log:
            answer = executor.run(functools.partial(_until_harm, rest, log), timeout)
            outcomes = _read(log) if isinstance(answer, Died) else answer
        if isinstance(answer, Died) and not outcomes:
            if rest[1:] and not keeps_log:  # It is not known which has died.
                most = 1
                continue
            outcomes = [outcome_of(answer, rest[0].if_it_dies)]
        most *= 1 if isinstance(answer, Died) or most >= len(trials) else 2
        for outcome in outcomes:
            done += 1
            yield unless_internal(outcome)


def _until_harm(trials: Sequence[Trial[_T]], log: IO[bytes] | None) -> list[Outcome[_T]]:
    outcomes, may_be_harmed = [], False
    for trial in trials:
        outcome = attempt(trial.task)
        if outcome.findings and may_be_harmed:
            break
        outcomes.append(outcome)
        if log:
            log.write(pickle.dumps(outcome))
        may_be_harmed |= trial.may_harm
        if outcome.findings or is_poisoned():
            break
    return outcomes


def _read(log: IO[bytes] | None) -> list[Outcome[Any]]:
    """Returns the outcomes that a process has left before its death."""
    outcomes = []
    if log:
        log.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                outcomes.append(pickle.load(log))
    return outcomes


def outcome_of(died: Died, finding_for: Callable[[str], Finding] | None) -> Outcome[Any]:
    if isinstance(died, Unsent):
        return Outcome.not_checked(died.how)
    if finding_for:
        return Outcome([finding_for(died.how)], ending=Status.DIED)
    return Outcome(reason=f"its process {died.how}", ending=Status.DIED)


def unless_internal(outcome: Outcome[_T]) -> Outcome[_T]:
    if outcome.status is Status.INTERNAL_ERROR:
        raise InternalError(outcome.findings[0])
    return outcome


@contextmanager
def trial_beside(trial: Trial[_T]) -> Iterator[Callable[[], Outcome[_T]]]:
    """Runs the trial meanwhile, where that can be done. It gives a function that waits for it."""
    with safest_executor().beside(functools.partial(attempt, trial.task)) as wait:

        def outcome() -> Outcome[_T]:
            answer = wait()
            if isinstance(answer, Died):
                return outcome_of(answer, trial.if_it_dies)
            return unless_internal(answer)

        yield outcome

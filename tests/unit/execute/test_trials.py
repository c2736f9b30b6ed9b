"""Deaths, time-outs and warm-up."""

import functools
import os
import signal

import pytest

from harness._torch.devices import can_fork
from harness.execute.endings import Died
from harness.execute.executor import Executor
from harness.execute.forking import ForkExecutor
from harness.execute.trials import Trial, run_trials
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.model.raising import InternalError

needs_fork = pytest.mark.skipif(not can_fork(), reason="This process cannot fork.")


def halve(number):
    return Outcome(value=os.kill(os.getpid(), signal.SIGKILL) if number % 2 else number // 2)


def outcomes(*trials):
    return list(run_trials(trials, ForkExecutor()))


def in_which_process(findings=(), **options):
    return Trial(lambda: Outcome(list(findings), value=os.getpid()), **options)


@needs_fork
def test_a_death_costs_only_its_own_trial():
    one, dead, other = outcomes(*(Trial(functools.partial(halve, each)) for each in (2, 3, 4)))
    assert (one.value, other.value, one.status) == (1, 2, Status.PASSED)
    assert (dead.status, dead.reason) == (Status.DIED, "its process was killed by SIGKILL")
    (dead,) = outcomes(Trial(lambda: halve(1), lambda how: Finding("crash", "died", how)))
    assert [each.headline for each in dead.findings] == [
        "was killed by SIGKILL"
    ] and not dead.reason


@needs_fork
def test_trials_share_a_process_until_one_has_findings_that_another_may_have_caused():
    wrong = in_which_process([Finding("output", "values", "wrong")])
    trials = [in_which_process(), wrong, in_which_process(may_harm=True), in_which_process(), wrong]
    first, second, third, fourth, fifth = (each.value for each in outcomes(*trials))
    assert (first, third) == (second, fourth) and len({os.getpid(), second, third, fifth}) == 4


@needs_fork
def test_an_error_of_ours_in_another_process_is_raised_here_after_the_earlier_outcomes():
    results = run_trials([in_which_process(), Trial(lambda: 1 / 0)], ForkExecutor())
    assert next(results).status is Status.PASSED
    with pytest.raises(InternalError, match=r"(?s)ZeroDivisionError.*Trial\(lambda: 1 / 0\)"):
        next(results)


@needs_fork
def test_a_task_that_never_ends_and_one_that_raises():
    assert ForkExecutor().run(signal.pause, timeout=0) == Died("did not finish in 0 seconds")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ForkExecutor().run(lambda: 1 / 0)


@pytest.mark.parametrize(("executor", "expected"), [(ForkExecutor(), [1, 2]), (Executor(), [])])
def test_warm_up_is_done_once_and_only_for_other_processes(executor, expected):
    done = []
    for number in (1, 2, 1):
        executor.warm_up(done.append, number)
    assert done == expected

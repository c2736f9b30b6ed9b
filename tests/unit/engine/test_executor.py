"""Deaths, time-outs and warm-up."""

import os
import signal

import pytest

from harness._torch.devices import can_fork
from harness.execute.executor import Died, Executor
from harness.execute.forking import ForkExecutor

needs_fork = pytest.mark.skipif(not can_fork(), reason="This process cannot fork.")


def halve(number):
    return os.kill(os.getpid(), signal.SIGKILL) if number % 2 else number // 2


@needs_fork
def test_a_death_costs_only_its_own_item():
    assert ForkExecutor().map(halve, [2, 3, 4]) == [1, Died("was killed by SIGKILL"), 2]
    assert len(set(ForkExecutor().map(lambda _: os.getpid(), [1, 2])) - {os.getpid()}) == 1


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

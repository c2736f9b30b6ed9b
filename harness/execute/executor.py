"""`Executor`: where a task runs. It owns deaths, time-outs and warm-up."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from harness.execute.endings import Died

_T = TypeVar("_T")
TIMEOUT = 600  # Seconds.


class Executor:
    """Runs tasks in this process, which then shares their fate."""

    # Whether a task needs no pickling, and finds all as it is here, open contexts included.
    copies_process = True

    def __init__(self, isolates: bool = False) -> None:
        self.isolates = isolates  # Whether a task's death spares the process that pytest runs in.

    def run(self, task: Callable[[], _T], timeout: int = TIMEOUT) -> _T | Died:
        """Returns the task's result, which must pickle."""
        return task()

    def beside(self, task: Callable[[], _T]) -> AbstractContextManager[Callable[[], _T | Died]]:
        """Runs the task meanwhile, if it can. It gives a function that waits for the result."""
        return nullcontext(lambda: self.run(task))

    def close(self) -> None:
        """Ends any process that it keeps, so that the next task finds no state of the last."""

    def warm_up(self, task: Callable[..., object], *args: Hashable) -> None:
        """Does once, here, what each new process would otherwise spend seconds on."""

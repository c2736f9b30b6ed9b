"""`Executor`: where a task runs. It owns deaths, time-outs and warm-up."""

import functools
import signal
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

_T = TypeVar("_T")
_Item = TypeVar("_Item")
TIMEOUT = 600  # Seconds.


@dataclass(frozen=True)
class Died:
    how: str  # "was killed by SIGSEGV"

    @classmethod
    def with_status(cls, code: int) -> "Died":
        return cls(
            f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
        )


class Unsent(Died):
    """The task was not run, since it cannot be sent to another process. `how` is a sentence."""


class Executor:
    """Runs tasks in this process, which then shares their fate."""

    # Whether a task needs no pickling, and finds all as it is here, open contexts included.
    copies_process = True

    def __init__(self, isolates: bool = False) -> None:
        self.isolates = isolates  # Whether a task's death spares the process that pytest runs in.

    def run(self, task: Callable[[], _T], timeout: int = TIMEOUT) -> _T | Died:
        """Returns the task's result, which must pickle."""
        return task()

    def map(self, task: Callable[[_Item], _T], items: Sequence[_Item]) -> Sequence[_T | Died]:
        """Runs the task on all items in one process, or if that dies, on each in its own."""
        together = self.run(lambda: [task(item) for item in items])
        if not isinstance(together, Died):
            return together
        if isinstance(together, Unsent):
            return [together] * len(items)
        return [self.run(functools.partial(task, item)) for item in items]

    def warm_up(self, task: Callable[..., object], *args: Hashable) -> None:
        """Does once, here, what each new process would otherwise spend seconds on."""

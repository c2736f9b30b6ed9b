"""How a process can fail to answer. Only the executors look at these."""

import signal
from dataclasses import dataclass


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

"""`Guess`: a call that the audit has made up from the given one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.capture.frozen_call import FrozenCall


@dataclass(frozen=True)
class Guess:
    word: str  # For `unsupported=`.
    change: str  # In words.
    paths: Sequence[str]  # Of the arguments that it is made to.
    call: FrozenCall
    # False if the arguments may no longer fit together, so that a crash would be the audit's doing.
    is_surely_valid: bool
    size: int | None = None  # The new one, if it changes a size.

    @property
    def title(self) -> str:
        return f"{self.change} for {listed(self.paths)}" if self.paths else self.change


def listed(paths: Iterable[str]) -> str:
    return ", ".join(f"`{path}`" for path in paths)

"""What a case is for. Unlike a golden, no flag rewrites these."""

from __future__ import annotations

import re
from dataclasses import dataclass

from harness._torch.library import name_of
from harness.errors import DeclarationError, points_at_user
from harness.modes import Selector


@dataclass(frozen=True)
class Expectation:
    modes: Selector | None


@dataclass(frozen=True)
class Calls(Expectation):
    op: str  # namespace.name, with .overload if only one counts
    n: int
    by_name: bool  # A name also stands for its namesakes from other files.


@dataclass(frozen=True)
class NoCopies(Expectation):
    pass


@points_at_user
def calls(op: object, n: int, *, modes: Selector | None = None) -> Expectation:
    """The final graph calls `op` (an op, or "namespace::name") exactly `n` times."""
    name = name_of(op)
    if isinstance(op, str) and re.fullmatch(r"\w+::\w+(\.\w+)?", op):
        name = op.replace("::", ".")
    if name is None:
        raise DeclarationError(f'calls takes an op or "namespace::name"; got {op!r}.')
    if not isinstance(n, int) or isinstance(n, bool) or n < 0:
        raise DeclarationError(f"calls takes a count of 0 or more; got {n!r}.")
    return Calls(modes, name, n, by_name=isinstance(op, str))


@points_at_user
def no_copies(*, modes: Selector | None = None) -> Expectation:
    """Custom ops' kernels work on the caller's own memory, as they do in eager."""
    return NoCopies(modes)

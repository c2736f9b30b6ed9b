"""What a case is for. Unlike a golden, no flag rewrites these."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness._torch.ops.library import name_of
from harness._torch.triton.graphs import kernel_name
from harness.model.errors import DeclarationError, did_you_mean, points_at_user
from harness.model.modes import Selector
from harness.model.stages import STAGES


@dataclass(frozen=True)
class Callee:
    """What a graph may call."""

    name: str  # An op's `namespace.name[.overload]`, or a function's own name.
    by_name: bool = False  # An op's name also stands for its namesakes from other files.

    @property
    def is_op(self) -> bool:
        return "." in self.name

    @property
    def bare_name(self) -> str:
        return self.name.split(".")[1] if self.is_op else self.name


@dataclass(frozen=True)
class Expectation:
    modes: Selector | None


@dataclass(frozen=True)
class Calls(Expectation):
    callee: Callee
    n: int
    at: str | None


@dataclass(frozen=True)
class NoCopies(Expectation):
    pass


@dataclass(frozen=True)
class Matches(Expectation):
    n: int


@dataclass(frozen=True)
class Counter(Expectation):
    name: str
    n: int


@dataclass(frozen=True)
class Compiles(Expectation):
    n: int


@dataclass(frozen=True)
class Pieces(Expectation):
    n: int
    outside: tuple[Callee, ...] | None


@points_at_user
def calls(
    op: object, n: int, *, modes: Selector | None = None, at: str | None = None
) -> Expectation:
    """The final graph, or that of the stage `at`, calls `op` exactly `n` times.

    `op` is an op, "namespace::name", a Triton kernel, or a function such as `torch.sigmoid`.
    """
    if at is not None and at not in STAGES:
        raise DeclarationError(
            f"There is no stage {at!r}.{did_you_mean(at, STAGES)} They are {', '.join(STAGES)}."
        )
    return Calls(modes, _callee("calls", op), _count("calls", n), at)


@points_at_user
def no_copies(*, modes: Selector | None = None) -> Expectation:
    """Custom ops' kernels work on the caller's own memory, as they do in eager."""
    return NoCopies(modes)


@points_at_user
def matches(n: int, *, modes: Selector | None = None) -> Expectation:
    """The pattern matcher makes `n` matches inside your passes. torch's own do not count."""
    return Matches(modes, _count("matches", n))


@points_at_user
def counter(name: str, n: int, *, modes: Selector | None = None) -> Expectation:
    """Compiling the forward graph adds `n` to Inductor's counter `name`."""
    if not isinstance(name, str) or not name:
        raise DeclarationError(f'counter takes a name such as "split_cat_pass"; got {name!r}.')
    return Counter(modes, name, _count("counter", n))


@points_at_user
def compiles(n: int, *, modes: Selector | None = None) -> Expectation:
    """Of the cell's calls, at the case's sizes, `n` make torch compile."""
    return Compiles(modes, _count("compiles", n, least=1))


@points_at_user
def pieces(
    n: int, *, outside: Sequence[object] | None = None, modes: Selector | None = None
) -> Expectation:
    """The backend splits off `n` submodules, and leaves just the ops in `outside` around them."""
    if not isinstance(outside, list | tuple | set | None):
        raise DeclarationError(f"outside= takes a list of ops or functions; got {outside!r}.")
    callees = None if outside is None else tuple(_callee("outside=", each) for each in outside)
    return Pieces(modes, _count("pieces", n), callees)


def _callee(taker: str, value: object) -> Callee:
    if isinstance(value, str) and re.fullmatch(r"\w+::\w+(\.\w+)?", value):
        return Callee(value.replace("::", "."), by_name=True)
    if name := name_of(value) or kernel_name(value):
        return Callee(name)
    home = getattr(getattr(value, "__objclass__", value), "__module__", None)
    name = getattr(value, "__name__", "")
    is_function = callable(value) and not isinstance(value, type) and name.isidentifier()
    if is_function and str(home).partition(".")[0] in ("torch", "_operator"):
        return Callee(name)
    raise DeclarationError(
        f'{taker} takes an op, "namespace::name" or a function of torch; got {value!r}.'
    )


def _count(taker: str, n: object, least: int = 0) -> int:
    if not isinstance(n, int) or isinstance(n, bool) or n < least:
        raise DeclarationError(f"{taker} takes a count of {least} or more; got {n!r}.")
    return n

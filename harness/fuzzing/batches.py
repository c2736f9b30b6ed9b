"""Draws programs from a strategy, the same ones for the same seed."""

from __future__ import annotations

import zlib

import hypothesis
from hypothesis.internal.conjecture import providers
from hypothesis.strategies import SearchStrategy

from harness._torch.patches import Patch
from harness.fuzzing.syntax import Program

_DRAWN, _KEPT_ONE_IN = 120, 4


def batch(strategy: SearchStrategy[Program], seed: str) -> list[Program]:
    drawn: list[Program] = []

    @hypothesis.seed(zlib.crc32(seed.encode()))
    @hypothesis.settings(
        max_examples=_DRAWN,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(program: Program) -> None:
        drawn.append(program)

    # Hypothesis mixes in numbers from whichever of the project's modules are loaded by now.
    with Patch.CONSTANTS.replace(getattr(providers, "Constants", set)):
        collect()
    # Its first examples are the smallest, and neighbours are often variations of each other.
    return list(dict.fromkeys(drawn[::-1]))[::_KEPT_ONE_IN]

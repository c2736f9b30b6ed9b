"""The ways to run a case. Importing them does not import torch."""

from harness.model.errors import DeclarationError
from harness.model.modes import AXES, AXIS_WORDS, EAGER
from harness.runners.runner import Runner
from harness.runners.torch_compile import AOT_EAGER, INDUCTOR

# Those that `modes=` can name.
RUNNERS: dict[str, Runner] = {runner.name: runner for runner in (AOT_EAGER, INDUCTOR)}


def register(runner: Runner) -> None:
    """Adds a runner from outside the harness, for the cases that are declared after it."""
    if not runner.name.isidentifier() or runner.name in (*RUNNERS, *AXIS_WORDS, EAGER, "all"):
        raise DeclarationError(f"A runner needs one word that is not taken; got {runner.name!r}.")
    if not set(runner.axes) <= set(AXES):
        raise DeclarationError(f"The axes are {', '.join(AXES)}; got {runner.axes!r}.")
    RUNNERS[runner.name] = runner

"""The ways to run a case. Importing them does not import torch."""

from harness.model.errors import DeclarationError
from harness.model.modes import AXES, AXIS_WORDS, EAGER, OWN, SETS
from harness.runners.export import AOTI, EXPORT
from harness.runners.runner import Runner
from harness.runners.stock import RESTART, STOCK
from harness.runners.torch_compile import AOT_EAGER, INDUCTOR

# Those that `modes=` can name.
RUNNERS: dict[str, Runner] = {
    runner.name: runner for runner in (AOT_EAGER, INDUCTOR, STOCK, RESTART, EXPORT, AOTI)
}


def register(runner: Runner) -> None:
    """Adds a runner from outside the harness, for the cases that are declared after it."""
    taken = (*RUNNERS, *AXIS_WORDS, *SETS, EAGER, OWN, "all")
    if not runner.name.isidentifier() or runner.name in taken:
        raise DeclarationError(f"A runner needs one word that is not taken; got {runner.name!r}.")
    if not set(runner.axes) <= set(AXES):
        raise DeclarationError(f"The axes are {', '.join(AXES)}; got {runner.axes!r}.")
    RUNNERS[runner.name] = runner

"""Runs the function as it is. This is the reference."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from harness.graphs.compilation import Compilation
from harness.model import modes
from harness.model.findings import Finding
from harness.runners.runner import Function, Runner, Settings


class Eager(Runner):
    def configured(self, settings: Settings) -> AbstractContextManager[object]:
        import torch

        # A case that is already decorated with torch.compile would otherwise be its own reference.
        stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
        return stance

    def wrap(self, function: Function, settings: Settings) -> Function:
        return function

    def source(self, settings: Settings, expression: Callable[[object], str]) -> list[str]:
        return ["lambda function: function"]

    def confirm(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[Finding]:
        return ()


EAGER_RUNNER = Eager(name=modes.EAGER, axes=(), may_use_inductor=False)

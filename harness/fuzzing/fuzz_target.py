"""`fuzz`: what to fuzz."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hypothesis.strategies import SearchStrategy

from harness.api.options import Options, parse_options
from harness.engine.cell import Spec
from harness.fuzzing import drawing_programs
from harness.fuzzing.syntax import Program
from harness.model.errors import DeclarationError, points_at_user
from harness.model.modes import Mode

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ALLOWED = ("modes", "backend", "compile", "inductor_config", "dynamo_config", "functorch_config")


@dataclass(frozen=True)
class FuzzTarget:
    __harness_fuzz__ = True  # How the pytest entry point knows it.

    strategy: SearchStrategy[Program]
    options: Mapping[str, Any]  # For `case` and `check`.
    programs: int
    seed: int
    home: str = ""  # `module.name`, by which a finding's case gets the options.
    device: str = "cpu"
    modes_of_run: Sequence[str] = ()  # From --harness-modes.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "strategy": None}  # Another process only runs the programs.

    def spec(self, program: Program) -> Spec:
        return self._spec(program.inputs)

    @property
    def modes(self) -> list[Mode]:
        return self._spec(lambda: ()).modes

    def _spec(self, inputs: object) -> Spec:
        (spec,) = parse_options(inputs, {**self.options, "device": self.device}, extra=())
        return (
            replace(spec, modes=spec.modes_in_run(self.modes_of_run)) if self.modes_of_run else spec
        )


@points_at_user
def fuzz(
    schemas: drawing_programs.Schemas = None,
    *,
    programs: int = 25,
    seed: int = 0,
    gradients: bool = False,
    **options: Unpack[Options],
) -> FuzzTarget:
    """Makes a test of `programs` generated programs, to assign to a variable in a case file.

    Under --harness-fuzz it is fuzzed for that long instead. See docs/fuzzing.md.
    """
    (spec,) = parse_options(lambda: (), options, extra=("schemas", "programs", "seed", "gradients"))
    for name in options.keys() - set(_ALLOWED):
        raise DeclarationError(f"fuzz takes no {name}=. Its options are {', '.join(_ALLOWED)}.")
    if type(programs) is not int or programs < 1 or type(seed) is not int:
        raise DeclarationError(
            f"programs= takes 1 or more, and seed= a whole number; got {programs!r} and {seed!r}."
        )
    if spec.configs["inductor"] and not spec.inductor_modes:
        raise DeclarationError("inductor_config= would have no effect: no mode runs Inductor.")
    strategy = drawing_programs.programs(schemas, gradients=gradients)
    return FuzzTarget(strategy, dict(options), programs, seed)

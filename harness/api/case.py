"""`case`: declares a function or module for pytest to collect."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar, cast

from harness.api.options import CaseOptions, check_target, parse_options, require_fit
from harness.engine.cell import Spec
from harness.engine.target import Target
from harness.model.errors import DeclarationError, Location, points_at_user, user_location

if TYPE_CHECKING:
    from expecttest import Expect
    from typing_extensions import Unpack

_T = TypeVar("_T", bound=Target)

# The module variable that lists a module's cases; the pytest entry point knows it too. A list,
# unlike the module's names, keeps a case that a later one shadows, and omits imported ones.
REGISTRY = "__harness_cases__"


@dataclass(frozen=True)
class Case:
    target: Target
    specs: list[Spec]
    name: str | None
    golden: bool | Expect
    location: Location
    sizes: object


@points_at_user
def case(
    *,
    inputs: Callable[..., object],
    name: str | None = None,
    golden: bool | Expect = True,
    **options: Unpack[CaseOptions],
) -> Callable[[_T], _T]:
    """Declares a function, an `nn.Module` or a module class as a case: one test per mode.

    `inputs` makes the arguments anew for each run. `golden` is True for a file under `goldens/`,
    an `expecttest.Expect` to keep the graphs inline, or False. See docs/reference.md for more.
    """
    specs = parse_options(inputs, options, extra=("inputs", "name", "golden"), is_for_pytest=True)
    if not _is_importing():  # Then pytest will not collect it, and give it fixtures.
        for spec in specs:
            require_fit(spec)
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise DeclarationError(f"name= takes some text; got {name!r}.")
    # Whoever passes an Expect has imported expecttest. Others need not have it.
    is_inline = isinstance(golden, getattr(sys.modules.get("expecttest"), "Expect", ()))
    if not (is_inline or isinstance(golden, bool)):
        raise DeclarationError(
            f"golden= takes True, False or an expecttest.Expect; got {golden!r}."
        )
    if is_inline and len(specs) > 1:
        raise DeclarationError(
            f"An inline golden holds one case's graphs, but params= makes {len(specs)} cases."
        )
    location = user_location()

    @points_at_user
    def declare(target: _T) -> _T:
        for spec in specs:
            check_target(target, spec)
        declared = cast(_T, _own_copy(target))
        (frame.f_globals if (frame := _module_frame()) else {}).setdefault(REGISTRY, []).append(
            Case(declared, specs, name, golden, location, options.get("sizes"))
        )
        return declared

    return declare


def _own_copy(target: Target) -> Target:
    """Copies a function, so that it can be several cases, each with its own name and marks."""
    if not isinstance(target, types.FunctionType):
        return target
    copy = types.FunctionType(
        target.__code__, target.__globals__, None, target.__defaults__, target.__closure__
    )
    copy.__kwdefaults__ = target.__kwdefaults__
    functools.update_wrapper(copy, target)
    if not hasattr(target, "__wrapped__"):
        del vars(copy)["__wrapped__"]
    return copy


def _module_frame() -> types.FrameType | None:
    """The top level of the module that is running, even if a helper calls `case` for it."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame


def _is_importing() -> bool:
    caller = (frame := _module_frame()) and frame.f_back
    return bool(caller and caller.f_code.co_name in ("exec_module", "_call_with_frames_removed"))

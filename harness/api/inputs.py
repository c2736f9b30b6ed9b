"""The `inputs` factory, and the sizes, params and fixtures that are passed to it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.engine.cell import Spec
from harness.engine.scenario import Inputs, Params
from harness.model.errors import DeclarationError


@dataclass(frozen=True)
class Fixture:
    """Stands for a pytest fixture among a factory's arguments, until a test has its value."""

    name: str


def bind_inputs(factory: object, sizes: object, params: Params) -> list[Inputs]:
    """The factory's call for each size, or its one call. `misfit` tells whether it takes them."""
    if not callable(factory):
        raise DeclarationError(
            "inputs= takes a function that makes the arguments anew for each run, as in "
            f"`inputs=lambda: (torch.randn(4),)`; got a {type(factory).__name__}. Copies of "
            "ready-made tensors would lose their offsets and shared storage."
        )
    signature = inspect.signature(factory)
    if not any(item.kind is item.VAR_KEYWORD for item in signature.parameters.values()):
        # The others may be for a module's constructor.
        params = {name: value for name, value in params.items() if name in signature.parameters}
    if sizes is None:
        return [Inputs(factory, (), params, "")]
    if not isinstance(sizes, list | tuple | range) or not sizes:
        raise DeclarationError(f"sizes= takes a list such as [4, 9]; got {sizes!r}.")
    return [_with_size(factory, signature, size, params) for size in sizes]


def with_rank(factory: object, ranks: int | None, params: Params) -> Params:
    """Adds `rank`, if the factory names it. Each rank puts in its own."""
    takes_it = ranks and callable(factory) and "rank" in inspect.signature(factory).parameters
    return {"rank": 0, **params} if takes_it else params


def misfit(bound: Sequence[Inputs], params: Params) -> str:
    """Why the factory cannot be called so, if it cannot."""
    signature = inspect.signature(bound[0].factory)
    for inputs in bound:
        try:
            signature.bind(*inputs.args, **inputs.kwargs)
        except TypeError as error:
            passed = (["a size"] if inputs.label else []) + [
                repr(x) for x in params if x in inputs.kwargs
            ]
            return (
                f"The inputs factory takes {signature}, but sizes= and params= pass it "
                f"{', '.join(passed) or 'nothing'}: {error}."
            )
    return ""


def with_fixtures(spec: Spec, sizes: object, is_fixture: Callable[[str], bool]) -> Spec:
    """Gives fixtures to a factory that has parameters left over."""
    if not misfit(spec.inputs, spec.params):
        return spec
    factory = spec.inputs[0].factory
    fixtures = {
        name: Fixture(name)
        for name, item in inspect.signature(factory).parameters.items()
        if item.default is item.empty and is_fixture(name)
    }
    bound = bind_inputs(factory, sizes, {**fixtures, **with_rank(factory, spec.ranks, spec.params)})
    if problem := misfit(bound, spec.params):
        raise DeclarationError(f"{problem} Any other parameter must be the name of a fixture.")
    return replace(spec, inputs=bound)


def fixture_names(spec: Spec) -> list[str]:
    return [each.name for each in spec.inputs[0].kwargs.values() if isinstance(each, Fixture)]


def _with_size(
    factory: Callable[..., Any], signature: inspect.Signature, size: object, params: Params
) -> Inputs:
    """Gives a size to the parameters that `params` leaves: whole to one, spread over several."""
    label = f"size {size!r}"
    if isinstance(size, Mapping):
        return Inputs(factory, (), {**params, **size}, label)
    free = [item for item in signature.parameters.values() if item.name not in params]
    required = [item for item in free if item.default is item.empty]
    values = tuple(size) if isinstance(size, tuple | list) and len(required) > 1 else (size,)
    takers = free[: len(values)]
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    if len(takers) < len(values) or any(item.kind not in by_name for item in takers):
        return Inputs(factory, values, params, label)
    named = {item.name: value for item, value in zip(takers, values, strict=True)}
    return Inputs(factory, (), {**params, **named}, label)

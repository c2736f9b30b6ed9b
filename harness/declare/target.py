"""The thing under test: a function, a module, or a module class."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from harness.errors import DeclarationError

Target = Callable[..., Any]


def check_target(target: object, params: Mapping[str, object]) -> None:
    if not callable(target):
        raise DeclarationError(f"A case is a function or an nn.Module; got {target!r}.")
    if not inspect.isclass(target):
        return
    if not issubclass(target, torch.nn.Module):
        raise DeclarationError(f"A class must be an nn.Module to be a case; got {target!r}.")
    try:
        _constructor(target).bind(None, **_constructor_params(target, params))
    except TypeError as error:
        raise DeclarationError(
            f"{target.__name__}() cannot be built: {error}. Name its arguments in params=, or "
            "pass an instance."
        ) from None


def instantiate(target: Target, params: Mapping[str, object]) -> Target:
    """A class gets the params that its constructor names."""
    if not inspect.isclass(target):
        return target
    return cast(Target, target(**_constructor_params(target, params)))


def _constructor(target: type[Any]) -> inspect.Signature:
    return inspect.signature(target.__init__)


def _constructor_params(target: type[Any], params: Mapping[str, object]) -> dict[str, object]:
    accepted = _constructor(target).parameters
    return {name: value for name, value in params.items() if name in accepted}


def own_name(target: Target) -> str:
    name = getattr(target, "__name__", type(target).__name__)
    return name if name.isidentifier() else "function"


def argument_names(function: Target, positional: int) -> list[str]:
    """The names of the function's parameters, with at least `positional` leading ones."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        signature = inspect.Signature()
    names = []
    rest = "args"
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            rest = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            break
        names.append(parameter.name)
    return names + [f"{rest}[{index}]" for index in range(positional - len(names))]

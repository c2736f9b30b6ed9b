"""The thing under test: a function, a module, or a module class."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch.nn.parameter import is_lazy

from harness.api.options import Spec
from harness.model.errors import DeclarationError

Target = Callable[..., Any]


def check_target(target: object, spec: Spec) -> None:
    if not callable(target):
        raise DeclarationError(f"A case is a function or an nn.Module; got {target!r}.")
    if isinstance(target, torch.nn.Module) and any(map(is_lazy, target.parameters())):
        raise DeclarationError(
            "A lazy module cannot be restored. Call it once before it is a case."
        )
    accepted: Mapping[str, object]
    accepted = _check_class(target, spec.params) if inspect.isclass(target) else {}
    for name in spec.params:
        if name not in accepted and name not in spec.inputs[0].kwargs:
            raise DeclarationError(
                f"params= has {name!r}, which neither the inputs factory nor a module's "
                "constructor takes."
            )


def _check_class(target: type[Any], params: Mapping[str, object]) -> dict[str, object]:
    if not issubclass(target, torch.nn.Module):
        raise DeclarationError(f"A class must be an nn.Module to be a case; got {target!r}.")
    accepted = constructor_params(target, params)
    try:
        _constructor(target).bind(None, **accepted)
    except TypeError as error:
        raise DeclarationError(
            f"{target.__name__}() cannot be built: {error}. Name its arguments in params=, or "
            "pass an instance."
        ) from None
    return accepted


def instantiate(target: Target, params: Mapping[str, object], device: str) -> Target:
    """A class gets the params that its constructor names."""
    if isinstance(target, torch.nn.Module) and device != "cpu":
        return copy.deepcopy(target).to(device)
    if not inspect.isclass(target):
        return target
    return cast(Target, target(**constructor_params(target, params)))


def _constructor(target: type[Any]) -> inspect.Signature:
    return inspect.signature(target.__init__)


def constructor_params(target: type[Any], params: Mapping[str, object]) -> dict[str, object]:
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

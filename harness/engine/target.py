"""The thing under test: a function, a module, or a module class."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

Target = Callable[..., Any]


def instantiate(target: Target, params: Mapping[str, object], device: str) -> Target:
    """The function or module to call. A class gets the params that its constructor names."""
    if isinstance(target, torch.nn.Module) and device != "cpu":
        return copy.deepcopy(target).to(device)
    if not inspect.isclass(target):
        return target
    return cast(Target, target(**constructor_params(target, params)))


def constructor_params(target: type[Any], params: Mapping[str, object]) -> dict[str, object]:
    accepted = inspect.signature(target.__init__).parameters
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

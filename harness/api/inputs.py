"""The `inputs` factory, and the `sizes` and `params` that are passed to it."""

import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from harness.engine.scenario import Inputs, Params
from harness.model.errors import DeclarationError


def parse_params(params: object) -> dict[str, Params]:
    """Each set of params, by the id that tells it from the others."""
    if params is None:
        return {"": {}}
    sets: Sequence[Params] = []
    if isinstance(params, Mapping) and all(map(_is_list, params.values())):
        sets = [dict(zip(params, row, strict=True)) for row in itertools.product(*params.values())]
    elif isinstance(params, list | tuple) and all(isinstance(row, Mapping) for row in params):
        sets = params
    if not sets or not all(sets) or not all(isinstance(key, str) for row in sets for key in row):
        raise DeclarationError(
            'params= takes lists by name, as in {"dtype": [torch.float32, torch.bfloat16]}, '
            f"or a list of dicts; got {params!r}."
        )
    ids = ["-".join(_param_id(*item) for item in row.items()) for row in sets]
    repeats = Counter(ids)
    unique = [name if repeats[name] == 1 else f"{name}@{index}" for index, name in enumerate(ids)]
    return dict(zip(unique, sets, strict=True))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def _param_id(name: str, value: object) -> str:
    if isinstance(value, torch.dtype | torch.memory_format | torch.device):
        text = str(value).removeprefix("torch.")
    elif isinstance(value, tuple | list) and all(isinstance(item, int) for item in value):
        text = "x".join(map(str, value)) or "scalar"
    elif isinstance(value, str | int | float | None):
        text = str(value)
    else:
        text = str(getattr(value, "__name__", name))
    return re.sub(r"[^\w.+-]", "_", text) or "_"


def bind_inputs(factory: object, sizes: object, params: Params) -> list[Inputs]:
    """The factory's call for each size, or its one call."""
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
    bound = [Inputs(factory, (), params, "")]
    if sizes is not None:
        if not isinstance(sizes, list | tuple | range) or not sizes:
            raise DeclarationError(f"sizes= takes a list such as [4, 9]; got {sizes!r}.")
        bound = [_with_size(factory, signature, size, params) for size in sizes]
    for inputs in bound:
        try:
            signature.bind(*inputs.args, **inputs.kwargs)
        except TypeError as error:
            passed = [*(["a size"] if sizes is not None else []), *map(repr, params)]
            raise DeclarationError(
                f"The inputs factory takes {signature}, but sizes= and params= pass it "
                f"{', '.join(passed) or 'nothing'}: {error}."
            ) from None
    return bound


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

"""`params=`: the sets of values for which a case is repeated."""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.scenario import Params
from harness.model.errors import DeclarationError


@dataclass(frozen=True)
class ParamSet:
    values: Params
    id: str = ""
    marks: Sequence[Any] = ()  # pytest's.


def parse_params(params: object) -> dict[str, ParamSet]:
    """Each set of params, by the id that tells it from the others."""
    if params is None:
        return {"": ParamSet({})}
    sets: list[ParamSet | None] = []
    if isinstance(params, Mapping) and all(map(_is_list, params.values())):
        columns = ([_one_value(name, each) for each in params[name]] for name in params)
        sets = list(map(_joined, itertools.product(*columns)))
    elif isinstance(params, list | tuple):
        sets = list(map(_one_row, params))
    valid = [x for x in sets if x and x.values and all(isinstance(key, str) for key in x.values)]
    if not sets or len(valid) < len(sets):
        raise DeclarationError(
            'params= takes lists by name, as in {"dtype": [torch.float32, torch.bfloat16]}, '
            f"or a list of dicts; got {params!r}."
        )
    repeats = Counter(each.id for each in valid)
    return {x.id if repeats[x.id] == 1 else f"{x.id}@{at}": x for at, x in enumerate(valid)}


def _unwrapped(item: Any) -> tuple[Any, str, Sequence[Any]]:
    """The value, id and marks of a `pytest.param`. Whoever passes one has imported pytest."""
    if not _is_pytest_param(item):
        return item, "", ()
    if len(item.values) != 1:
        raise DeclarationError(f"In params=, pytest.param takes one value or one dict; got {item}.")
    return item.values[0], _as_id(item.id) if isinstance(item.id, str) else "", item.marks


def _is_pytest_param(item: object) -> bool:
    return "pytest" in sys.modules and isinstance(item, type(sys.modules["pytest"].param()))


def _one_value(name: str, item: object) -> ParamSet:
    value, given_id, marks = _unwrapped(item)
    return ParamSet({name: value}, given_id or _param_id(name, value), marks)


def _one_row(item: object) -> ParamSet | None:
    row, given_id, marks = _unwrapped(item)
    if not isinstance(row, Mapping):
        return None
    joined = _joined([_one_value(*each) for each in row.items()])
    return ParamSet(joined.values, given_id or joined.id, [*marks, *joined.marks])


def _joined(parts: Sequence[ParamSet]) -> ParamSet:
    values = {name: value for each in parts for name, value in each.values.items()}
    marks = [mark for each in parts for mark in each.marks]
    return ParamSet(values, "-".join(each.id for each in parts), marks)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) and not _is_pytest_param(value)


def _param_id(name: str, value: object) -> str:
    if isinstance(value, torch.dtype | torch.memory_format | torch.device):
        text = str(value).removeprefix("torch.")
    elif isinstance(value, tuple | list) and all(isinstance(item, int) for item in value):
        text = "x".join(map(str, value)) or "scalar"
    elif isinstance(value, str | int | float | None):
        text = str(value)
    else:
        text = str(getattr(value, "__name__", name))
    return _as_id(text)


def _as_id(text: str) -> str:
    return re.sub(r"[^\w.+-]", "_", text) or "_"

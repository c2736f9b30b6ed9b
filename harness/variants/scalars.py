"""`scalars`: other numbers. With a factor of 1 or a tiny epsilon, its loss does not show."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from harness.variants.dtypes import FLOAT_DTYPES
from harness.variants.edges import changing, floats_of, is_constant, varied
from harness.variants.placing import with_values
from harness.variants.variant import FOR_STOCK, PATHS, CallArgs, Variant, VariantKind

_INTEGER, _FLOAT = 2, 2.5
_SMALL, _MOST = 0.01, 4


def _make(args: CallArgs) -> Iterator[Variant]:
    ones = [path for path, x in args.leaves.items() if type(x) in (int, float) and x == 1]
    tensors = {path: args.tensors[path] for path in args.sample}
    ones += [path for path, x in tensors.items() if x.dtype in FLOAT_DTYPES and (x == 1).all()]
    floats = [path for path in ones if type(args.leaves[path]) is not int]
    if ones:  # An integer may be a dimension or a count, which eager then refuses.
        yield _variant(ones, _variant(floats) if floats and floats != ones else None)


def _variant(paths: Sequence[str], fallback: Variant | None = None) -> Variant:
    change, label = functools.partial(_changed, paths), f"other numbers than 1 for {PATHS}"
    return Variant(label, paths, change, fallback=fallback, is_guess=True)


def _changed(paths: Sequence[str], args: CallArgs) -> CallArgs:
    def other(one: Any) -> object:
        if isinstance(one, torch.Tensor):
            return with_values(one, torch.full_like(one, _FLOAT))
        return _INTEGER if type(one) is int else _FLOAT

    return args.replacing({path: other(args.leaves[path]) for path in paths})


def _each_alone(args: CallArgs) -> Iterator[Variant]:
    assert args.schema
    defaults = {each.name: each.default for each in args.schema.arguments if each.has_default}
    values = {**defaults, **args.values}
    for name in [name for name, x in values.items() if type(x) is float][:_MOST]:
        old = cast(float, values[name])
        is_telling = _SMALL < abs(old) < 1 / _SMALL
        for new in (old / 2, old * _FLOAT, 0.0) if is_telling else (0.25,):
            yield _with(name, new, is_guess=True, has_ties=not new)
    for name in [name for name, x in values.items() if type(x) is int][:_MOST]:
        for new in (cast(int, values[name]) + step for step in (-1, 1)):  # It may be a count.
            yield _with(name, new, is_guess=True, is_surely_valid=False)
    flags = [name for name, x in values.items() if type(x) is bool and name not in defaults]
    for name in flags[:_MOST]:  # `optional` has the others.
        yield _with(name, not values[name], is_surely_valid=False, tries_derivative=True)
    for path in floats_of(args)[:_MOST]:  # Such as a norm's weight of ones.
        if is_constant(args.tensors[path]):
            yield changing("varied values", [path], varied)


def _with(name: str, value: float, **traits: Any) -> Variant:
    label = f"{value:g}" if type(value) is float else str(value)
    return Variant(f"{label} for {PATHS}", [name], lambda x: x.replacing({name: value}), **traits)


SCALARS = VariantKind("scalars", _make, [FOR_STOCK]).in_audits(_each_alone)

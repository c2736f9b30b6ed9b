"""`optional`: optional arguments left out, given, or flipped."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from harness._torch.ops.library import Argument
from harness._torch.pytree import tree_leaves
from harness.variants.dtypes import FLOAT_DTYPES
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind

_GIVEN: dict[str, object] = {"float": 0.5, "int": 1, "SymInt": 1, "bool": True, "number": 0.5}


def _make(args: CallArgs) -> Iterator[Variant]:
    for argument in args.schema.arguments if args.schema else ():
        name, value = argument.name, args.values.get(argument.name, argument.default)
        if isinstance(value, bool):
            if argument.has_default:
                yield replace(_with(name, not value, str(not value)), tries_derivative=True)
        elif value is None:
            yield from _given(args, argument)
        elif argument.type.startswith("Optional["):
            yield replace(_with(name, None, "None"), is_surely_valid=True)
        elif argument.has_default and name in args.values and _differs(value, argument.default):
            yield _with(name, argument.default, "the default")


def _differs(value: object, default: object) -> bool:
    return any(isinstance(each, torch.Tensor) for each in tree_leaves(value)) or value != default


def _given(args: CallArgs, argument: Argument) -> Iterator[Variant]:
    name, kind = argument.name, argument.real_type.removeprefix("Optional[").removesuffix("]")
    like = next((each for each in args.tensors.values() if each.dtype in FLOAT_DTYPES), None)
    if kind == "Tensor" and like is not None:
        generator = torch.Generator().manual_seed(0)
        # A residual or a mask, a bias, or a scale.
        for shape in dict.fromkeys([like.shape, like.shape[-1:], torch.Size([1])]):
            values = torch.rand(shape, generator=generator, device="cpu") + 0.5
            yield _with(name, values.to(like), f"a tensor of {list(shape)}")
    elif kind == "ScalarType" and like is not None:
        dtype = torch.float32 if like.dtype != torch.float32 else torch.bfloat16
        yield _with(name, dtype, str(dtype))
    elif kind in _GIVEN:
        yield _with(name, _GIVEN[kind], str(_GIVEN[kind]))


def _with(name: str, value: object, shown: str) -> Variant:
    def change(args: CallArgs) -> CallArgs:
        return args.replacing({name: value})

    return Variant(f"{shown} for {PATHS}", [name], change, is_surely_valid=False)


OPTIONAL = VariantKind("optional", _make, [FOR_AUDIT])

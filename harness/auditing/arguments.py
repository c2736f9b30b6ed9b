"""Guesses at the same call in other dtypes, under autocast, and with other optional arguments."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from harness._torch.ops.library import Argument
from harness.auditing.guess import Guess
from harness.auditing.layouts import movable
from harness.capture.frozen_call import FrozenCall, TensorRef, argument_of

DTYPES, AUTOCAST, OPTIONAL = "dtypes", "autocast", "optional"

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_GIVEN: dict[str, object] = {"float": 0.5, "int": 1, "SymInt": 1, "bool": True, "number": 0.5}


def guesses(call: FrozenCall) -> Iterator[Guess]:
    for make in (other_dtypes, _other_optionals, _other_autocast):
        yield from make(call)


def other_dtypes(call: FrozenCall) -> Iterator[Guess]:
    """The tensors that have the first floating one's dtype in each other, widest first."""
    tensors = call.tensors()
    own = next((each.dtype for each in tensors.values() if each.dtype in _FLOATS), None)
    group = [path for path, tensor in tensors.items() if tensor.dtype == own]
    # To cast tensors that overlap would change the call.
    if group and {path for path in group if tensors[path].numel()} <= set(movable(call)):
        for dtype in (each for each in _FLOATS if each != own):
            cast = {path: tensors[path].to(dtype) for path in group}
            values = {name: dtype if each is own else each for name, each in call.values.items()}
            variant = call.with_tensors({**tensors, **cast}, values)
            yield Guess(DTYPES, str(dtype).removeprefix("torch."), group, variant, True)


def _other_autocast(call: FrozenCall) -> Iterator[Guess]:
    if call.autocast_dtype:
        yield Guess(AUTOCAST, "without autocast", [], replace(call, autocast_dtype=None), True)
    elif any(view.dtype in _FLOATS[1:] for view in call.views.values()):
        is_half = any(view.dtype == torch.float16 for view in call.views.values())
        dtype = torch.float16 if is_half else torch.bfloat16
        yield Guess(AUTOCAST, "under autocast", [], replace(call, autocast_dtype=dtype), True)


def _other_optionals(call: FrozenCall) -> Iterator[Guess]:
    for argument in call.schema.arguments:
        name, value = argument.name, call.values.get(argument.name, argument.default)
        if isinstance(value, bool):
            if argument.has_default:
                yield _with(call, argument, not value, str(not value), False)
        elif value is None:
            yield from _given(call, argument)
        elif argument.type.startswith("Optional["):
            yield _with(call, argument, None, "None", True)
        elif argument.has_default and name in call.values and value != argument.default:
            yield _with(call, argument, argument.default, "the default", False)


def _given(call: FrozenCall, argument: Argument) -> Iterator[Guess]:
    kind = argument.real_type.removeprefix("Optional[").removesuffix("]")
    like = next((each for each in call.tensors().values() if each.dtype in _FLOATS), None)
    if kind == "Tensor" and like is not None:
        generator = torch.Generator().manual_seed(0)
        # A residual or a mask, a bias, or a scale.
        for shape in dict.fromkeys([like.shape, like.shape[-1:], torch.Size([1])]):
            values = torch.rand(shape, generator=generator, device="cpu") + 0.5
            yield _with(call, argument, values.to(like), f"a tensor of {list(shape)}", False)
    elif kind == "ScalarType" and like is not None:
        dtype = torch.float32 if like.dtype != torch.float32 else torch.bfloat16
        yield _with(call, argument, dtype, str(dtype), False)
    elif kind in _GIVEN:
        yield _with(call, argument, _GIVEN[kind], str(_GIVEN[kind]), False)


def _with(call: FrozenCall, argument: Argument, value: object, shown: str, is_valid: bool) -> Guess:
    name = argument.name
    tensors = {path: each for path, each in call.tensors().items() if argument_of(path) != name}
    if isinstance(value, torch.Tensor):
        tensors[name], value = value, TensorRef(name)
    variant = call.with_tensors(tensors, {**call.values, name: value})
    return Guess(OPTIONAL, shown, [name], variant, is_valid)

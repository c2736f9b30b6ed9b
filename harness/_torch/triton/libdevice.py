"""Gives Triton's interpreter the common functions of libdevice, computed by torch."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from harness._torch.ops.interception import without_modes

_MODULES = re.compile(r"triton\.language\.extra(\.\w+)?\.libdevice")
# The others that work have the name of a function in torch or torch.special.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(["rint", "nearbyint"], torch.round),
    **dict.fromkeys(["finitef", "isfinited"], torch.isfinite),
    **dict.fromkeys(["divide", "div"], torch.div),
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),  # Halves go away from zero.
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "fma": lambda x, y, z: x * y + z,
    "saturate": lambda x: x.clamp(0, 1),
    "sinpi": lambda x: (x * math.pi).sin(),
    "cospi": lambda x: (x * math.pi).cos(),
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
}
_AS_IN_TORCH = re.compile(
    "abs|floor|ceil|trunc|r?sqrt|exp2?|expm1|log(2|10|1p)?|a?(sin|cos|tan)h?|atan2|hypot|pow"
    "|erf(c|cx|inv)?|lgamma|fmod|copysign|isnan|isinf|signbit|add|sub|mul"
)


@contextmanager
def with_libdevice(kernel: Callable[..., Any], interpreter: Any) -> Iterator[None]:
    """Replaces libdevice, and the functions imported from it, among the kernel's globals."""
    names = kernel.__globals__
    stand_ins: dict[str, object] = {}
    for name, value in names.items():
        if inspect.ismodule(value) and _MODULES.fullmatch(value.__name__):
            stand_ins[name] = _Libdevice(interpreter)
        elif inspect.isfunction(value) and _MODULES.fullmatch(value.__module__ or ""):
            stand_ins[name] = functools.partial(_call, interpreter, value.__name__)
    originals = {name: names[name] for name in stand_ins}
    names.update(stand_ins)
    try:
        yield
    finally:
        names.update(originals)


class _Libdevice:
    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_call, self._interpreter, name)


def _call(interpreter: Any, name: str, *operands: Any) -> Any:
    plain = re.sub(r"^fast_(\w+)f$|^(saturate)f$|^(\w+)_rn$", r"\1\2\3", name)
    function = _FUNCTIONS.get(plain)
    if _AS_IN_TORCH.fullmatch(plain):
        function = getattr(torch, plain, None) or getattr(torch.special, plain)
    if function is None:
        raise NotImplementedError(f"libdevice.{name}")
    language = interpreter.tl
    tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in operands]
    with without_modes():
        arrays = (torch.from_numpy(each.handle.data.astype(numpy.float64)) for each in tensors)
        result = function(*arrays).numpy()
    dtype = language.int1 if result.dtype == bool else tensors[0].dtype
    data = result if result.dtype == bool else result.astype(tensors[0].handle.data.dtype)
    is_block = any(each.type.is_block() for each in tensors)
    kind = language.block_type(dtype, list(data.shape)) if is_block else dtype
    return language.tensor(interpreter.TensorHandle(data, dtype), kind)

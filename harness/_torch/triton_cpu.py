"""Runs Triton kernels on CPU tensors, under Triton's interpreter, for the length of a cell."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch


@dataclass
class Interpreted:
    """What the interpreter was asked to do."""

    launches: int = 0
    unsound: str = ""  # A dtype that it met and gets wrong.


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@contextmanager
def interpreting_triton(device: str) -> Iterator[Interpreted]:
    """TRITON_INTERPRET would have to be set before Triton is imported, and hides kernels from
    Dynamo. This patches launching instead, and tells torch that Triton can be used.
    """
    seen = Interpreted()
    with ExitStack() as stack:
        if device == "cpu" and _has_triton():
            for owner, name, value in _patches(seen):
                stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield seen


def _patches(seen: Interpreted) -> Iterator[tuple[object, str, object]]:
    try:
        triton, compiler, interpreter = (
            importlib.import_module(f"triton{name}")
            for name in ("", ".backends.compiler", ".runtime.interpreter")
        )
    except ImportError:
        return  # A folder of that name, or a Triton that cannot load. Its kernels will say so.
    launch, make_value = triton.JITFunction.run, interpreter.TensorHandle.__init__

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in values):
            return launch(kernel, *args, **kwargs)
        seen.launches += 1
        return _interpreted(interpreter.InterpretedFunction, kernel.fn).run(*args, **kwargs)

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(interpreter.InterpretedFunction, kernel.fn)(*args, **kwargs)

    def noting_dtype(value: Any, *args: Any, **kwargs: Any) -> None:
        make_value(value, *args, **kwargs)
        if str(value.dtype).startswith(("bf16", "fp8")):
            seen.unsound = str(value.dtype)

    yield triton.JITFunction, "run", run
    yield triton.JITFunction, "__call__", call
    yield interpreter.TensorHandle, "__init__", noting_dtype
    # There is nothing to time, so the first config wins.
    yield triton.runtime.Autotuner, "_bench", lambda *args, **kwargs: [0.0] * 3
    yield importlib.import_module("torch.utils._triton"), "has_triton", lambda: True
    if not torch.cuda.is_available():
        # torch finds the arguments that a kernel writes in its IR, for which any target will do.
        target = compiler.GPUTarget("cuda", 80, 32)
        driver = SimpleNamespace(get_current_target=lambda: target)
        yield type(triton.runtime.driver), "active", _Fixed(driver)


class _Fixed:
    """Outranks an attribute of the instance, which is what older versions have."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __get__(self, instance: object, owner: type) -> object:
        return self._value

    def __set__(self, instance: object, value: object) -> None:
        pass


@functools.cache
def _interpreted(interpreted_function: Callable[..., Any], function: Callable[..., Any]) -> Any:
    return interpreted_function(function)

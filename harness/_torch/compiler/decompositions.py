"""Runs a traced graph with the decompositions that AOTAutograd applies, and with no more of it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher

from harness._torch.ops.library import Op

_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_DEVICES = (DispatchKey.CPU, DispatchKey.CUDA)


@contextmanager
def noting_decompositions(
    without: str = "",
) -> Iterator[tuple[Callable[..., Any], list[str]]]:
    """Gives a backend, and the ops that its graphs have taken apart, the innermost first."""
    used: list[str] = []
    ops = [
        op
        for op in {*decomposition_table, *torch._ops.get_cached_ops()}
        if isinstance(op, Op) and op.namespace == "aten" and op.py_kernels.keys() & _KEYS
    ]

    def noting(op: Op, decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = decompose(*args, **kwargs)
        if (name := str(op.overloadpacket)) not in used:
            used.append(name)
        return result

    def run(module: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as stack:
            for op in ops:
                kernels = {key: each for key, each in op.py_kernels.items() if key not in _KEYS}
                for key in (
                    () if str(op.overloadpacket) == without else op.py_kernels.keys() & _KEYS
                ):
                    kernels[key] = functools.partial(noting, op, op.py_kernels[key])
                if torch.is_inference_mode_enabled() and DispatchKey.Autograd in kernels:
                    # That skips the key, but AOTAutograd leaves the mode while it traces.
                    kernels |= dict.fromkeys(_DEVICES, kernels[DispatchKey.Autograd])
                stack.enter_context(mock.patch.dict(op.py_kernels, kernels, clear=True))
                stack.enter_context(mock.patch.dict(op._dispatch_cache, clear=True))
            stack.enter_context(enable_python_dispatcher())
            return module(*args)

    yield (lambda module, examples: functools.partial(run, module)), used

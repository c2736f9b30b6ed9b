"""Finds the Python functions behind an op, which the dispatcher does not hand out."""

import gc
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import KERNELS, Op, is_composite
from harness._torch.ops.running import has_own_fake, run_fake
from harness.system.origins import origin_of_module

_AUTOGRAD = "torch._library.autograd"
_Function = Callable[..., Any]
_ENTERED: dict[Op, tuple[types.CodeType, dict[str, object]] | None] = {}


@dataclass
class Definition:
    kernel: _Function | None = None  # None for C++.
    fake: _Function | None = None
    backward: _Function | None = None
    setup_context: _Function | None = None
    dispatch_key: str = ""  # Empty for a `torch.library.custom_op`.


def definition_of(op: Op, seen: Definition | None) -> Definition:
    """The op's Python functions. `seen` is what `watch_call` found, if the op was called."""
    seen = seen or Definition()
    custom = torch._library.custom_ops._maybe_get_opdef(op.name())
    if custom is not None:
        kernel = seen.kernel or custom._init_fn
        return Definition(
            kernel, custom._abstract_fn, custom._backward_fn, custom._setup_context_fn
        )
    fake = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    return Definition(
        KERNELS.get(op) or seen.kernel or _entered_kernel(op),
        _as_registered(fake.func) if fake else seen.fake,
        *_registered_backward(op),
        dispatch_key=f"Composite{'Implicit' if is_composite(op) else 'Explicit'}Autograd",
    )


def has_backward_formula(op: Op) -> bool:
    if custom := torch._library.custom_ops._maybe_get_opdef(op.name()):
        return custom._backward_fn is not None
    keys = ("Autograd", "AutogradCPU", "AutogradCUDA")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def _registered_backward(op: Op) -> tuple[_Function | None, _Function | None]:
    """What `register_autograd` was given, which only the closures that it made still hold."""
    if not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Autograd):
        return None, None
    gc.unfreeze()  # A fork has frozen the heap, which hides it.
    for function in gc.get_objects():
        if type(function) is types.FunctionType and function.__module__ == _AUTOGRAD:
            held = inspect.getclosurevars(function).nonlocals
            if held.get("op") is op and "info" in held:
                return held["info"]._backward_fn, held["info"]._setup_context_fn
    return None, None


def _as_registered(fake: _Function) -> _Function:
    """The fake kernel, without the closure that `register_fake` puts around it."""
    if getattr(fake, "__module__", "") != "torch.library":
        return fake
    function: _Function = inspect.getclosurevars(fake).nonlocals.get("func", fake)
    return function


def watch_call(
    op: Op, args: Args, kwargs: Kwargs, proceed: Callable[[], Any], seen: Definition
) -> Any:
    """Makes the call, and notes in `seen` which Python functions it enters first."""
    if has_own_fake(op):
        with suppress(Exception):
            _first_function(lambda: run_fake(op, args, kwargs), seen, "fake")
    return _first_function(proceed, seen, "kernel")


def _first_function(call: Callable[[], Any], seen: Definition, role: str) -> Any:
    def profile(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and _is_kernel(frame):
            sys.setprofile(earlier)
            setattr(seen, role, _function_of(frame))

    earlier = sys.getprofile()
    sys.setprofile(profile)
    try:
        return call()
    finally:
        sys.setprofile(earlier)


def _is_kernel(frame: types.FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith("<")
    return not is_generated and origin_of_module(frame.f_globals.get("__name__")).is_under_test


def _function_of(frame: types.FrameType) -> _Function | None:
    gc.unfreeze()
    return _function_with(frame.f_code, frame.f_locals)


def _function_with(code: types.CodeType, variables: Mapping[str, object]) -> _Function | None:
    """Finds the function that has this code. Closures that share it differ in their cells."""
    for function in gc.get_referrers(code):
        if isinstance(function, types.FunctionType) and function.__code__ is code:
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            if all(variables.get(name) is cell.cell_contents for name, cell in cells):
                return function
    return None


def note_kernel(op: Op) -> Callable[[], None]:
    """Notes the Python function that the op's next call enters. Returns what ends the looking."""

    def profile(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and _is_kernel(frame):
            stop()
            code = frame.f_code
            _ENTERED[op] = code, {name: frame.f_locals.get(name) for name in code.co_freevars}

    def stop() -> None:
        if sys.getprofile() is profile:
            sys.setprofile(None)

    is_known = op in KERNELS or torch._library.custom_ops._maybe_get_opdef(op.name())
    if not (is_known or op in _ENTERED or sys.getprofile()):
        _ENTERED[op] = None
        sys.setprofile(profile)
    return stop


def _entered_kernel(op: Op) -> _Function | None:
    return _function_with(*entered) if (entered := _ENTERED.get(op)) else None


def loaded_libraries() -> list[str]:
    return sorted(torch.ops.loaded_libraries)

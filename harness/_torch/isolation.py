"""Leaves the process as a cell found it, whatever the cell did."""

from __future__ import annotations

import copy
import gc
import logging
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch

from harness._torch.settings import CONFIGS

_FROZEN_AT_START = 10_000  # Python itself freezes a few hundred objects.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.overrides._get_current_function_mode_stack, lambda modes: _set_function_modes(modes)),
]


def seed(value: int) -> None:
    torch.manual_seed(value)
    numpy.random.seed(value)
    random.seed(value)


@contextmanager
def isolated() -> Iterator[None]:
    with ExitStack() as stack:
        for read, write in _SWITCHES:
            stack.callback(_restore, read, write, read())
        for config in CONFIGS.values():
            stack.callback(_restore_settings, config, _read_settings(config))
        stack.enter_context(warnings.catch_warnings())
        # torch's use of its own deprecated code would be a crash under `-W error`.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"torch\.")
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.enter_context(dispatch_state_restored())
        stack.callback(torch.compiler.reset)
        stack.enter_context(_trace_log_kept_from_pytest())
        yield


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """A full collection walks all of torch's objects, and takes as long as a compile."""
    if gc.get_freeze_count() > _FROZEN_AT_START:  # Someone else has frozen the heap.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()


@contextmanager
def _trace_log_kept_from_pytest() -> Iterator[None]:
    """Any handler turns torch's structured trace on: hundreds of empty lines under each failure."""
    trace_log = logging.getLogger("torch.__trace")
    intruders = [each for each in trace_log.handlers if type(each).__module__ == "_pytest.logging"]
    for handler in intruders:
        trace_log.removeHandler(handler)
    try:
        yield
    finally:
        for handler in intruders:
            trace_log.addHandler(handler)


@contextmanager
def dispatch_state_restored() -> Iterator[None]:
    """An exception from the compiler must be dropped, and collected, inside this.

    A compile that fails inside `with torch.inference_mode()` leaves that C++ guard alive in the
    traceback. When it dies it puts the compiler's dispatch keys back, and even eager then fails.
    """
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    # Entering the current mode again makes its guard restore the autograd state on the way out.
    with (
        torch._C._PreserveDispatchKeyGuard(),
        torch.inference_mode(inference),
        torch.set_grad_enabled(grad),
    ):
        yield


def _restore(read: Callable[[], Any], write: Callable[[Any], object], value: object) -> None:
    if read() != value:
        write(value)


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _read_settings(config: Any) -> dict[str, tuple[Any, Any]]:
    """Each setting's value, and for a container its contents too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Deprecated settings warn when read.
        values = {
            name: getattr(config, name) for name, entry in config._config.items() if not entry.hide
        }
    return {
        name: (value, copy.copy(value) if type(value) in (dict, list, set) else value)
        for name, value in values.items()
    }


def _restore_settings(config: Any, saved: dict[str, tuple[Any, Any]]) -> None:
    for name, (now, _) in _read_settings(config).items():
        value, contents = saved.get(name, (now, now))
        if contents is not value and contents != value:
            value.clear()
            (value.extend if isinstance(value, list) else value.update)(contents)
        if now is not value:
            setattr(config, name, value)

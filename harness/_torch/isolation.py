"""Leaves the process as a cell found it, whatever the cell did."""

import copy
import functools
import importlib
import logging
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy
import torch
from torch._dynamo.utils import set_torch_function_mode_stack
from torch.utils._config_module import _UNSET_SENTINEL

from harness._torch import precision
from harness._torch.compiler.leftovers import forgetting_compiles
from harness._torch.compiler.settings import CONFIGS
from harness._torch.generators import generators_restored

_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.overrides._get_current_function_mode_stack, set_torch_function_mode_stack),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
    (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
    (precision.read_settings, precision.write_settings),
]
_is_isolated = ContextVar("is_isolated", default=False)


def read_switches() -> list[object]:
    return [read() for read, _ in _SWITCHES]


def write_switches(values: Sequence[object]) -> None:
    for (read, write), value in zip(_SWITCHES, values, strict=True):
        if read() != value:
            write(value)


def seed(value: int) -> None:
    if torch.accelerator.is_available():
        torch.manual_seed(value)
    else:  # The general form formats a traceback for each kind of device that is absent.
        torch.default_generator.manual_seed(value)
    numpy.random.seed(value)
    random.seed(value)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Keeps OpenMP's threads from starting. Once they have, a fork of the user's would hang."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def is_isolated() -> bool:
    """Whether what runs now is a cell, or other work of the harness."""
    return _is_isolated.get()


@contextmanager
def isolated() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_is_isolated.reset, _is_isolated.set(True))
        stack.callback(write_switches, read_switches())
        stack.callback(_restore_settings, _read_settings())
        stack.enter_context(warnings.catch_warnings())
        # torch's use of its own deprecated code would be a crash under `-W error`.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"torch\.")
        stack.enter_context(generators_restored())
        stack.enter_context(dispatch_state_restored())
        stack.enter_context(forgetting_compiles())
        stack.enter_context(_trace_log_kept_from_pytest())
        yield


@contextmanager
def _trace_log_kept_from_pytest() -> Iterator[None]:
    """Takes pytest's handlers off torch's trace log, which they would fill with empty lines."""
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
    """Restores the dispatcher. A compiler's exception must be dropped and collected inside this.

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


def assigned_settings() -> dict[tuple[str, str], object]:
    """The compiler's settings that differ from their defaults, by module and name."""
    return {
        (config.__name__, name): value
        for config, name, entry in _settings()
        if (value := _assigned(entry)) is not _UNSET_SENTINEL and value != entry.default
    }


def assign_settings(values: Mapping[tuple[str, str], object]) -> None:
    for (module, name), value in values.items():
        setattr(importlib.import_module(module), name, value)


@functools.cache
def _settings() -> list[tuple[Any, str, Any]]:
    """The module, name and entry of each setting. An alias stands as what it names."""
    found = []
    for config in CONFIGS.values():
        for name, entry in config._config.items():
            owner = config
            while entry.alias:
                module, _, name = entry.alias.partition(".config.")  # The name may have dots.
                owner = importlib.import_module(f"{module}.config")
                entry = owner._config[name]
            if isinstance(entry.default, dict | list | set) and not entry.hide:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # Deprecated settings warn when read.
                    getattr(owner, name)  # A container is made when it is first read.
            found.append((owner, name, entry))
    return found


def _assigned(entry: Any) -> Any:
    """The value that the user has given a setting, or torch's mark for "not set"."""
    value = entry.user_override
    return value.get() if isinstance(value, ContextVar) else value


def _read_settings() -> list[tuple[Any, Any]]:
    """Each setting's value, and for a container its contents too."""
    values = [_assigned(entry) for _, _, entry in _settings()]
    return [(each, copy.copy(each) if type(each) in (dict, list, set) else each) for each in values]


def _restore_settings(saved: list[tuple[Any, Any]]) -> None:
    for (config, name, entry), (value, contents) in zip(_settings(), saved, strict=True):
        if contents is not value and contents != value:
            value.clear()
            (value.extend if isinstance(value, list) else value.update)(contents)
        if _assigned(entry) is not value:
            setattr(config, name, value)

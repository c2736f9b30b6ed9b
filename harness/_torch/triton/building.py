"""Builds a Triton kernel for a named GPU, which needs no GPU."""

import importlib
import os
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from harness._torch.patches import Patch
from harness.model.errors import DeclarationError, first_line

TARGET_VARIABLE = "HARNESS_TRITON_TARGET"


class DoesNotBuildError(Exception):
    """Triton's compiler refuses the kernel, as it would on that GPU."""


def target_name() -> str:
    name = os.environ.get(TARGET_VARIABLE, "sm_90")
    if not re.fullmatch(r"sm_\d+|gfx\w+", name):
        raise DeclarationError(f"{TARGET_VARIABLE} takes a name such as sm_80; got {name!r}.")
    return name


class FixedDriver:
    """Stands for Triton's driver. As a descriptor it outranks what older versions' instance has."""

    def __get__(self, instance: object, owner: type) -> object:
        name = target_name()
        make = importlib.import_module("triton.backends.compiler").GPUTarget
        target = make("cuda", int(name[3:]), 32) if name[0] == "s" else make("hip", name, 64)
        return SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: name,  # The key of a kernel's builds.
            get_current_stream=lambda device: None,
        )

    def __set__(self, instance: object, value: object) -> None:
        pass


def build(launch: Callable[..., Any], kernel: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Builds what this launch would run. Returns why that could not be tried, if it could not."""
    name, errors = target_name(), importlib.import_module("triton.errors")
    try:
        with Patch.DRIVER.replace(FixedDriver()):
            launch(kernel, *args, **{**kwargs, "warmup": True})
    except errors.TritonError as error:
        raise DoesNotBuildError(
            f"{kernel.fn.__name__} does not build for {name}: {error}"
        ) from error
    except Exception as error:  # Such as a missing ptxas. Wrong arguments will show when it runs.
        return f"{kernel.fn.__name__} could not be built for {name}: {first_line(error)}"
    return ""

"""Runs Triton kernels on CPU tensors, under Triton's interpreter, for the length of a cell."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from harness._torch.ops.interception import without_modes
from harness._torch.patches import Patch
from harness._torch.triton.bounds import Bounds, Overrun
from harness._torch.triton.building import FixedDriver, build
from harness._torch.triton.libdevice import with_libdevice
from harness.model.moved_names import causes


@dataclass
class Interpreted:
    """What the interpreter was asked to do."""

    launches: int = 0
    unsound: str = ""  # Why what it computed, if anything, is not what a GPU would.
    not_built: set[str] = field(default_factory=set)  # Why no build for a GPU could be tried.
    overruns: set[Overrun] = field(default_factory=set)


_open: list[Interpreted] = []


def is_interpreting() -> bool:
    return bool(_open)


def has_launched() -> bool:
    """Whether a kernel has run under the innermost interpreter."""
    return bool(_open and _open[-1].launches)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@contextmanager
def interpreting_triton(device: str, builds: bool = True) -> Iterator[Interpreted]:
    """Sends launches to the interpreter, and tells torch that Triton can be used.

    TRITON_INTERPRET would have to be set before Triton is imported, and hides kernels from Dynamo.
    With `builds`, each kernel is first built for a GPU, which takes a second or more.
    """
    seen = Interpreted()
    with ExitStack() as stack:
        if device == "cpu" and _has_triton():
            _open.append(seen)
            stack.callback(_open.pop)
            for patch, value in _patches(seen, builds):
                stack.enter_context(patch.replace(value))
        yield seen


def _patches(seen: Interpreted, builds: bool) -> Iterator[tuple[Patch, object]]:
    try:
        triton, interpreter = map(importlib.import_module, ["triton", "triton.runtime.interpreter"])
    except ImportError:
        return  # A folder of that name, or a Triton that cannot load. Its kernels will say so.
    launch = _real_launch()
    make_value, convert, bounds = Patch.VALUE.original, Patch.SCALAR.original, Bounds(seen.overruns)

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in values):
            return launch(kernel, *args, **kwargs)
        seen.launches += 1
        name, problem = kernel.fn.__name__, ""
        bounds.launch(name, dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        if builds:
            with without_modes():
                problem = build(launch, kernel, args, kwargs)
        seen.not_built.update(filter(None, [problem]))
        try:
            with _language_restored(triton.language), with_libdevice(kernel.fn, interpreter):
                return _interpreted(interpreter.InterpretedFunction, kernel.fn).run(*args, **kwargs)
        except interpreter.InterpreterError as error:
            # It builds for a GPU, so it is valid. A failed device_assert is the kernel's own doing.
            cause = causes(error)[-1]
            if not (problem or isinstance(cause, AssertionError)):
                said = f"{type(cause).__name__}: {cause}".partition("\n")[0]
                seen.unsound = f"Triton's interpreter cannot run {name} ({said})"
            raise

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        with with_libdevice(kernel.fn, interpreter):
            return _interpreted(interpreter.InterpretedFunction, kernel.fn)(*args, **kwargs)

    def as_scalar(value: Any) -> Any:
        """On a GPU a float argument is a float32 tensor, with methods such as `to`."""
        if not isinstance(value, float):
            return convert(value)
        float32 = triton.language.float32
        handle = interpreter.TensorHandle(numpy.array([value], numpy.float32), float32)
        return triton.language.tensor(handle, float32)

    def noting_dtype(value: Any, *args: Any, **kwargs: Any) -> None:
        make_value(value, *args, **kwargs)
        if str(value.dtype).startswith(("bf16", "fp8")):
            seen.unsound = f"Triton's interpreter gets {value.dtype} wrong"

    yield Patch.LAUNCH, run
    yield Patch.DEVICE_CALL, call
    yield Patch.VALUE, noting_dtype
    yield from bounds.patches()
    yield Patch.SCALAR, as_scalar
    yield Patch.AUTOTUNE, lambda *args, **kwargs: [0.0] * 3
    yield Patch.HAS_TRITON, lambda *args, **kwargs: True
    if not torch.cuda.is_available():
        # torch finds the arguments that a kernel writes in its IR, for which any target will do.
        yield Patch.DRIVER, FixedDriver()


@functools.cache
def _real_launch() -> Any:
    """It is asked for before the first patch, so that a nested one does not find that."""
    return Patch.LAUNCH.original


@contextmanager
def _language_restored(language: Any) -> Iterator[None]:
    """Takes the functions that the interpreter leaves in `tl` out again.

    With them, torch's analysis of a kernel would fail, and take every argument for written.
    """
    core = language.core
    owners = [language, core, language.math, core.tensor, core.dtype]
    owners += filter(None, [getattr(core, "tensor_descriptor_base", None)])
    saved = [(owner, dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for owner, members in saved:
            for name, value in list(vars(owner).items()):
                if name not in members:
                    if not inspect.ismodule(value):
                        delattr(owner, name)
                elif members[name] is not value:
                    setattr(owner, name, members[name])


@functools.cache
def _interpreted(interpreted_function: Callable[..., Any], function: Callable[..., Any]) -> Any:
    return interpreted_function(function)

"""Runs Triton kernels on CPU tensors, under Triton's interpreter, for the length of a cell."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from harness._torch.patches import Patch


@dataclass
class Interpreted:
    """What the interpreter was asked to do."""

    launches: int = 0
    unsound: str = ""  # A dtype that it met and gets wrong.
    overruns: set[str] = field(default_factory=set)  # Kernels whose stray stores were held back.


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@contextmanager
def interpreting_triton(device: str) -> Iterator[Interpreted]:
    """Sends launches to the interpreter, and tells torch that Triton can be used.

    TRITON_INTERPRET would have to be set before Triton is imported, and hides kernels from Dynamo.
    """
    seen = Interpreted()
    with ExitStack() as stack:
        if device == "cpu" and _has_triton():
            for patch, value in _patches(seen):
                stack.enter_context(patch.replace(value))
        yield seen


def _patches(seen: Interpreted) -> Iterator[tuple[Patch, object]]:
    try:
        triton, compiler, interpreter = (
            importlib.import_module(f"triton{name}")
            for name in ("", ".backends.compiler", ".runtime.interpreter")
        )
    except ImportError:
        return  # A folder of that name, or a Triton that cannot load. Its kernels will say so.
    launch, make_value, store = (each.original for each in (Patch.LAUNCH, Patch.VALUE, Patch.STORE))
    running = SimpleNamespace(name="", extents=[])

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in values):
            return launch(kernel, *args, **kwargs)
        seen.launches += 1
        running.name, running.extents = kernel.fn.__name__, _extents(values)
        with _language_restored(triton.language):
            return _interpreted(interpreter.InterpretedFunction, kernel.fn).run(*args, **kwargs)

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(interpreter.InterpretedFunction, kernel.fn)(*args, **kwargs)

    def guarded_store(
        builder: Any, places: Any, value: Any, mask: Any, *rest: Any, **more: Any
    ) -> Any:
        inside = numpy.zeros(places.data.shape, dtype=bool)
        for start, end in running.extents:
            inside |= (places.data >= start) & (places.data < end)
        # A store that is wholly elsewhere may follow a pointer that the kernel has loaded.
        if (mask.data & inside).any() and (mask.data & ~inside).any():
            seen.overruns.add(running.name)
            mask = interpreter.TensorHandle(mask.data & inside, mask.dtype)
        return store(builder, places, value, mask, *rest, **more)

    def noting_dtype(value: Any, *args: Any, **kwargs: Any) -> None:
        make_value(value, *args, **kwargs)
        if str(value.dtype).startswith(("bf16", "fp8")):
            seen.unsound = str(value.dtype)

    yield Patch.LAUNCH, run
    yield Patch.DEVICE_CALL, call
    yield Patch.VALUE, noting_dtype
    yield Patch.STORE, guarded_store
    yield Patch.AUTOTUNE, lambda *args, **kwargs: [0.0] * 3
    yield Patch.HAS_TRITON, lambda *args, **kwargs: True
    if not torch.cuda.is_available():
        # torch finds the arguments that a kernel writes in its IR, for which any target will do.
        target = compiler.GPUTarget("cuda", 80, 32)
        driver = SimpleNamespace(get_current_target=lambda: target)
        yield Patch.DRIVER, _Fixed(driver)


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


def _extents(values: tuple[Any, ...]) -> list[tuple[int, int]]:
    """Where the arguments' storages lie. A contract's copies have margins to catch stray writes."""
    storages = [each.untyped_storage() for each in values if isinstance(each, torch.Tensor)]
    if not all(each.resizable() for each in storages):
        return []
    return [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]


class _Fixed:
    """A class attribute that outranks the instance's, which is what older versions have."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __get__(self, instance: object, owner: type) -> object:
        return self._value

    def __set__(self, instance: object, value: object) -> None:
        pass


@functools.cache
def _interpreted(interpreted_function: Callable[..., Any], function: Callable[..., Any]) -> Any:
    return interpreted_function(function)

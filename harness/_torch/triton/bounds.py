"""Holds each load, store and atomic of an interpreted kernel against its arguments' storages."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from harness._torch.patches import Patch
from harness.model.report import count


@dataclass(frozen=True, order=True)
class Overrun:
    kernel: str
    writes: bool
    place: str = field(compare=False)  # The first, as a sentence.


@dataclass
class Bounds:
    """An access that lies outside is noted and held back, so that the process survives it."""

    overruns: set[Overrun]
    _kernel: str = ""
    _extents: dict[str, tuple[int, int]] = field(default_factory=dict)  # By parameter.
    _has_own_pointers: bool = False  # It has made one from an integer, which may point anywhere.

    def launch(self, kernel: str, arguments: Mapping[str, object]) -> None:
        self._kernel, self._has_own_pointers = kernel, False
        self._extents = {
            name: (storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            for name, storage in _storages(arguments)
        }

    def patches(self) -> Iterator[tuple[Patch, object]]:
        for patch, places, mask, writes in (
            (Patch.LOAD, 1, 2, False),
            (Patch.STORE, 1, 3, True),
            (Patch.ATOMIC, 2, 4, True),
        ):
            access = functools.partial(self._access, patch.original, places, mask, writes)
            yield patch, lambda *args, access=access, **kwargs: access(*args, **kwargs)
        cast = Patch.POINTER.original

        def to_pointer(*args: Any) -> Any:
            self._has_own_pointers = True
            return cast(*args)

        yield Patch.POINTER, to_pointer

    def _access(
        self, original: Any, places_at: int, mask_at: int, writes: bool, *args: Any, **kwargs: Any
    ) -> Any:
        places, mask = args[places_at].data, args[mask_at]
        wanted = numpy.broadcast_to(mask.data, places.shape).astype(bool)
        width = max(args[places_at].get_element_ty().primitive_bitwidth // 8, 1)
        inside = numpy.zeros(places.shape, dtype=bool)
        for start, end in self._extents.values():
            inside |= (places >= start) & (places + width <= end)
        outside = wanted & ~inside
        if (
            outside.any()
            and self._extents
            and ((wanted & inside).any() or not self._has_own_pointers)
        ):
            self.overruns.add(Overrun(self._kernel, writes, self._place(int(places[outside][0]))))
            handle = importlib.import_module("triton.runtime.interpreter").TensorHandle
            args = (*args[:mask_at], handle(wanted & inside, mask.dtype), *args[mask_at + 1 :])
        return original(*args, **kwargs)

    def _place(self, address: int) -> str:
        gaps = [
            (address - end, "past the end", name)
            if address >= start
            else (start - address, "before the start", name)
            for name, (start, end) in self._extents.items()
        ]
        gap, side, name = min(gaps)
        how_far = count(gap, "byte") if gap > 0 else "just"
        return f"The first such place is {how_far} {side} of the storage of `{name}`."


def _storages(arguments: Mapping[str, object]) -> Iterator[tuple[str, torch.UntypedStorage]]:
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            yield name, value.untyped_storage()
        elif isinstance(value, tuple):
            yield from _storages({f"{name}[{at}]": each for at, each in enumerate(value)})
        elif isinstance(base := getattr(value, "base", None), torch.Tensor):  # A descriptor's.
            yield name, base.untyped_storage()

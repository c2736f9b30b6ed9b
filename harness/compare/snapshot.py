"""Copies of tensors that keep their layout and what they share."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from harness._torch.tensors import storage_bytes
from harness.compare.leaves import as_tensor, key_suffix, summary
from harness.compare.memory import kept, slabs
from harness.compare.values import has_arithmetic

Plain = int | float | complex | str

# Added to the path of an argument that a call has rebound, to name the memory it had before.
AS_PASSED = " (as passed)"
GRADIENT = ".grad"
TANGENT = " (its tangent)"


@dataclass(frozen=True)
class View:
    """Where a tensor's elements lie. `storage` indexes the snapshot's storages."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: torch.device
    conjugated: bool
    negated: bool

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def byte_offset(self) -> int:
        return self.offset * self.dtype.itemsize

    def fits(self, storage: torch.Tensor) -> bool:
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.is_empty or (self.offset + reach + 1) * self.dtype.itemsize <= len(storage)

    def bytes_in(self, storage: torch.Tensor) -> torch.Tensor:
        """The view's part of a per-byte tensor, with one more dimension for an element's bytes."""
        width = self.dtype.itemsize
        strides = [step * width for step in self.strides]
        return storage.as_strided([*self.shape, width], [*strides, 1], self.byte_offset)

    def values_in(self, storage: torch.Tensor) -> torch.Tensor:
        values = whole_elements(storage, self.dtype).as_strided(
            self.shape, self.strides, self.offset
        )
        values = values.conj_physical() if self.conjugated else values
        return -values if self.negated else values


def whole_elements(storage: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return storage[: len(storage) - len(storage) % dtype.itemsize].view(dtype)


@dataclass(frozen=True)
class Snapshot:
    """Values by path, at one moment. Each storage is copied once, whole, as bytes."""

    leaves: dict[str, View | Plain] = field(default_factory=dict)
    storages: list[torch.Tensor] = field(default_factory=list)
    orders: dict[str, list[str]] = field(default_factory=dict)  # The keys of each dict.

    @classmethod
    def of(cls, values: Iterable[tuple[str, object]], lent: Container[int] = ()) -> Snapshot:
        """Copies the values. Of the storages at the `lent` addresses it keeps no byte."""
        snapshot = cls()
        indices: dict[tuple[torch.device, int], int] = {}
        alive = []  # So that no address is used twice.
        for path, value in values:
            tensor = as_tensor(value)
            if tensor is None:
                snapshot.leaves[path] = summary(value)
                if isinstance(value, dict):
                    snapshot.orders[path] = [key_suffix(key)[1:-1] for key in value]
                continue
            alive.append(tensor)
            memory = storage_bytes(tensor)
            index = indices.setdefault((tensor.device, memory.data_ptr()), len(indices))
            if memory.data_ptr() in lent:
                memory = memory[:0]
            if index == len(snapshot.storages):
                snapshot.storages.append(kept(memory))
            elif len(memory) > len(snapshot.storages[index]):
                snapshot.storages[index] = kept(memory)
            snapshot.leaves[path] = View(
                index,
                tensor.dtype,
                tuple(tensor.shape),
                tuple(tensor.stride()),
                int(tensor.storage_offset()),
                tensor.device,
                tensor.is_conj(),
                tensor.is_neg(),
            )
        return snapshot

    @property
    def views(self) -> dict[str, View]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, View)}

    def view(self, path: str) -> View | None:
        leaf = self.leaves.get(path)
        return leaf if isinstance(leaf, View) else None

    def storage(self, view: View) -> torch.Tensor:
        return self.storages[view.storage]

    def values(self, view: View) -> torch.Tensor:
        return view.values_in(self.storage(view))

    def numbers(self, path: str) -> torch.Tensor | None:
        """A tensor's or a Python number's values, if they can be subtracted."""
        leaf = self.leaves.get(path)
        if isinstance(leaf, View):
            usable = has_arithmetic(leaf.dtype) and leaf.fits(self.storage(leaf))
            return self.values(leaf) if usable else None
        if isinstance(leaf, float | complex):
            dtype = torch.float64 if isinstance(leaf, float) else torch.complex128
            return torch.tensor(leaf, dtype=dtype, device="cpu")
        is_int = isinstance(leaf, int) and abs(leaf) < 2**63
        return torch.tensor(leaf, device="cpu") if is_int else None

    def bytes(self, view: View) -> torch.Tensor:
        return view.bytes_in(self.storage(view))


Masks = dict[str, torch.Tensor]  # By path, a flag for each byte of the tensor's whole storage.


@dataclass
class Undefined:
    """The bytes of a call's results that eager itself does not pin down."""

    uninitialised: Masks = field(default_factory=dict)
    # These change only if uninitialised memory holds NaN, as masked-out attention rows do.
    open_to_nan: Masks = field(default_factory=dict)

    def elements(self, path: str, view: View) -> tuple[torch.Tensor | None, ...]:
        """Which of a tensor's elements are uninitialised, and which are open to NaN."""
        both = self.uninitialised, self.open_to_nan
        return tuple(view.bytes_in(each[path]).any(-1) if path in each else None for each in both)


class Flags(NamedTuple):
    requires_grad: bool
    is_inference: bool


@dataclass(frozen=True)
class Call:
    """What one call of a function was given and what it left."""

    before: Snapshot
    after: Snapshot  # The outputs and the arguments, together, so that sharing shows.
    outputs: Set[str]
    in_place: Set[str] = frozenset()  # The arguments that lie in the caller's storage.
    recycled: Set[str] = frozenset()  # The outputs in memory that an earlier call returned.
    # What the backward pass left. Its outputs are the gradients.
    backward: Call | None = None
    roots: Sequence[str] = ()  # The paths that it started from.
    remark: str = ""  # Why there was no backward pass, though something requires grad.
    # This side's own Python values before the call, and where it has passed one of them on.
    plain_before: Mapping[str, Plain] = field(default_factory=dict)
    passed_on: Mapping[str, str] = field(default_factory=dict)
    captured: Set[str] = frozenset()  # The Python values outside its arguments that eager changed.
    hidden: Set[str] = frozenset()  # What no caller sees. Only its values count.
    flags: Mapping[str, Flags] = field(default_factory=dict)  # Of the results.
    # By name, a digest of each global generator's state before the call and after it.
    generators: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # The ops that were called for their effect, in order, each with its strings and integers.
    effects: Sequence[tuple[str, str]] = ()
    unwaited: Set[str] = frozenset()  # Where a collective may still have been writing.
    undefined: Undefined = field(default_factory=Undefined)  # Once eager has been probed.
    # By path, the elements that follow from an overflow of eager's own, where that was looked for.
    overflowed: Mapping[str, torch.Tensor] = field(default_factory=dict)
    is_backward: bool = False
    is_replayed: bool = False  # Whether it has gone on from a recording somewhere.
    makers: Mapping[str, int] = field(default_factory=dict)  # By path, the step of that replay.
    # By path, each element's rounding noise, where it was estimated during the run.
    estimates: Mapping[str, torch.Tensor] = field(default_factory=dict)

    @property
    def has_drawn(self) -> bool:
        return any(before != after for before, after in self.generators.values())

    def start(self, path: str) -> View | None:
        """The argument as it was passed, if it can be compared element by element."""
        start, view = self.before.view(path), self.after.view(path)
        fits = start and start.fits(self.before.storage(start))
        is_alike = start and view and (start.shape, start.dtype) == (view.shape, view.dtype)
        return start if fits and is_alike else None

    def numbers_before(self, path: str) -> torch.Tensor | None:
        return self.before.numbers(path) if self.start(path) else None


def passes_of(calls: Iterable[Call]) -> list[Call]:
    """Returns each call, followed by its backward pass if it has one."""
    return [each for call in calls for each in (call, call.backward) if each]


def unstable_bytes(runs: Sequence[Snapshot]) -> Masks:
    masks = {}
    for path, view in runs[0].views.items():
        memory = runs[0].storage(view)
        mask = torch.zeros_like(memory, dtype=torch.bool)
        for run in runs[1:]:
            other = run.view(path)
            if other and len(run.storage(other)) == len(memory):
                for slab in slabs(memory):
                    mask[slab] |= run.storage(other)[slab] != memory[slab]
        if mask.any():
            masks[path] = mask
    return masks

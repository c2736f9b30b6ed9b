"""Copies and comparisons whose memory does not grow with the tensors.

A cell keeps each storage as it was before and after each call, on both sides. Large copies lie in
temporary files, and are in memory one slab at a time.
"""

import itertools
import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress

import torch

LARGE_BYTES = 1 << 26
SLAB_ELEMENTS = 1 << 22
_SHARED_BYTES = 1 << 16

Slab = tuple[slice, ...]

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_latest: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()


def kept(memory: torch.Tensor) -> torch.Tensor:
    """A copy of these bytes on the CPU, which must not be written to."""
    if len(memory) < _SHARED_BYTES:
        return _copy(memory)
    # A model's weights are the same before and after every call, and one copy serves all.
    place = memory.device, memory.data_ptr()
    earlier = _latest.get(place)
    if earlier is None or not equal(memory, earlier):
        earlier = _latest[place] = _copy(memory)
    return earlier


def revived(copy: torch.Tensor, device: torch.device) -> torch.Tensor:
    """New memory with the bytes of a `kept` copy, which goes on serving while they are the same."""
    memory = copy_into(torch.empty_like(copy, device=device), copy)
    _latest[memory.device, memory.data_ptr()] = copy
    return memory


def _copy(memory: torch.Tensor) -> torch.Tensor:
    if len(memory) > LARGE_BYTES and hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError), tempfile.TemporaryFile() as file:  # A full disk leaves memory.
            for slab in slabs(memory):
                file.write(memory[slab].cpu().numpy().data)
            file.flush()
            _mappings.add(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            return torch.frombuffer(mapping, dtype=torch.uint8)
    return memory.to("cpu", copy=True)


def holds_large_copies() -> bool:
    return bool(_mappings)


def slabs(tensor: torch.Tensor) -> Iterator[Slab]:
    """Indices that cover the tensor once and keep its dimensions, in the order of its memory."""
    if 0 < tensor.numel() <= SLAB_ELEMENTS and not _mappings:
        yield tuple(slice(0, each) for each in tensor.shape)
        return
    steps, room = [1] * tensor.dim(), SLAB_ELEMENTS
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    for dim in reversed(order):
        steps[dim] = max(min(tensor.size(dim), room), 1)
        room //= steps[dim]
    for starts in itertools.product(*(range(0, tensor.size(dim), steps[dim]) for dim in order)):
        start = dict(zip(order, starts, strict=True))
        try:
            yield tuple(slice(start[dim], start[dim] + steps[dim]) for dim in range(len(order)))
        finally:
            for mapping in _mappings:
                mapping.madvise(mmap.MADV_DONTNEED)


def equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape:
        return False
    if one.numel() >= _SHARED_BYTES and _are_words(one) and _are_words(other):
        if (one.device, one.data_ptr()) == (other.device, other.data_ptr()):
            return True
        one, other = (each.view(-1).view(torch.int64) for each in (one, other))  # Much faster.
    return all(torch.equal(one[slab].cpu(), other[slab].cpu()) for slab in slabs(one))


def _are_words(tensor: torch.Tensor) -> bool:
    is_aligned = tensor.numel() % 8 == tensor.storage_offset() % 8 == 0
    return tensor.dtype == torch.uint8 and tensor.is_contiguous() and is_aligned


def unequal(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A mask on the CPU."""
    mask = torch.empty(one.shape, dtype=torch.bool, device="cpu")
    for slab in slabs(one):
        mask[slab] = one[slab].cpu() != other[slab].cpu()
    return mask


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    for slab in slabs(source):
        target[slab] = source[slab]
    return target

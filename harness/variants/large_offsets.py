"""`large_offsets`: rows that lie so far apart that an offset does not fit in 32 bits."""

from collections.abc import Iterator

import torch

from harness.compare.overlap import span
from harness.system.mappings import sparse_memory
from harness.variants.placing import aligned, dense_strides, order_of
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind

_SIGNED, _UNSIGNED = 1 << 31, 1 << 32
_MOST_ROWS = 1 << 12  # Each takes a page.


def _outermost(tensor: torch.Tensor) -> int | None:
    return next((each for each in order_of(tensor)[::-1] if tensor.shape[each] > 1), None)


def _far_apart(tensor: torch.Tensor) -> torch.Tensor:
    outer = _outermost(tensor)
    assert outer is not None
    rows, strides = tensor.shape[outer], dense_strides(tensor.shape, order_of(tensor))
    # The stride itself fits in 32 bits where it can, so that only the product overflows.
    reach = _UNSIGNED if rows > 3 and tensor.is_cpu else _SIGNED
    strides[outer] = aligned(tensor, reach // (rows - 1) + 1)
    size = span(torch.empty_strided(tensor.shape, strides, device="meta")) * tensor.element_size()
    try:
        if tensor.is_cpu:  # An offset that wraps round lands in the first part, and reads zeros.
            before = _SIGNED * tensor.element_size()
            memory = torch.frombuffer(
                sparse_memory(before + size), dtype=torch.uint8, offset=before
            )
        else:
            memory = torch.empty(size, dtype=torch.uint8, device=tensor.device)
    except (OSError, RuntimeError):
        raise MemoryError(f"there is no room for {size >> 30} GiB of addresses") from None
    # No view of it, since a view's backward pass would fill a tensor of that size.
    far = tensor.new_empty(0).set_(memory.untyped_storage(), 0, tensor.shape, strides)
    return far.copy_(tensor)


def _make(args: CallArgs) -> Iterator[Variant]:
    for path in args.sample:
        outer = _outermost(tensor := args.tensors[path])
        if outer is not None and tensor.shape[outer] <= _MOST_ROWS:
            label = f"offsets past 2^31 in {PATHS}"
            yield Variant(label, [path], lambda each: each, place=_far_apart)


LARGE_OFFSETS = VariantKind("large_offsets", _make, [FOR_AUDIT], covered_by="padded")

"""What the variants with other sizes share: which tensors go together, and how they grow."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from harness.capture.frozen_args import Tensors
from harness.variants.placing import dense_strides, order_of
from harness.variants.variant import CallArgs, Variant

Reshape = Callable[[torch.Tensor], torch.Tensor]
MOST_GROUPS = 2
# One more is just past the edge of a block of any smaller power of two.
_BLOCKS = (128, 1024)  # Only along a row are blocks as long as the second.
MOST_GROWN = 1 << 16  # Elements.


def resizable(args: CallArgs) -> Tensors:
    return {path: args.tensors[path] for path in args.movable if args.tensors[path].dim()}


@dataclass(frozen=True)
class LeadingGroup:
    """Tensors that have one leading size."""

    tensors: Tensors
    size: int
    is_untied: bool  # Nothing else in the call has that size, or counts on it.
    is_everything: bool
    is_first: bool


def leading_groups(args: CallArgs) -> Iterator[LeadingGroup]:
    free = resizable(args)
    for size in list(dict.fromkeys(map(len, free.values())))[:MOST_GROUPS]:
        group = {path: tensor for path, tensor in free.items() if len(tensor) == size}
        # A size can agree by chance, as that of a bias does with the batch.
        shape = next(iter(group.values())).shape
        alike = {path: tensor for path, tensor in group.items() if tensor.shape == shape}
        for each in [group, alike] if len(alike) < len(group) else [group]:
            shapes = (x.shape[1:] if path in each else x.shape for path, x in args.tensors.items())
            is_alone = not any(size in shape for shape in shapes)
            is_everything = all(path in each or x.numel() <= 1 for path, x in args.tensors.items())
            is_first = next(iter(free)) in each
            yield LeadingGroup(each, size, is_untied(args) and is_alone, is_everything, is_first)


def is_untied(args: CallArgs, followed: int = 1) -> bool:
    """Returns whether no index or count ties the arguments together."""
    numbers = [value for value in args.leaves.values() if type(value) is int]
    has_indices = any(each.dtype in (torch.int32, torch.int64) for each in args.tensors.values())
    return not has_indices and all(number <= 1 or number == followed for number in numbers)


def affordable(args: CallArgs, variants: Iterable[Variant]) -> Iterator[Variant]:
    """Skips costly row counts: attention squares them, and the interpreter takes rows singly."""
    costly = _BLOCKS if args.is_interpreted else _BLOCKS[1:]
    for each in variants:
        if (each.size or 0) - 1 not in costly or _rows(each.change(args)) <= _rows(args):
            yield each


def _rows(args: CallArgs) -> int:
    return max(math.prod(each.shape[:-1]) for each in args.tensors.values())


def reshaped(
    paths: Iterable[str], reshape: Reshape, sizes: dict[int, int], args: CallArgs
) -> CallArgs:
    """Returns the call with these tensors changed. Numbers that repeat a shape or a size follow."""
    new = {path: reshape(args.tensors[path]) for path in paths}
    shapes = [(list(args.tensors[path].shape), list(each.shape)) for path, each in new.items()]
    shapes += [(before[1:], after[1:]) for before, after in shapes if sizes and before[1:]]
    shapes += [([before], [after]) for before, after in sizes.items() if before > 1]

    def follow(value: object) -> object:
        if type(value) is int and value > 1:
            return sizes.get(value, value)
        if isinstance(value, list | tuple) and all(type(item) is int for item in value):
            return next((type(value)(now) for was, now in shapes if was == list(value)), value)
        return value

    return args.replacing({name: follow(each) for name, each in args.values.items()}).replacing(new)


def in_place_of(paths: Iterable[str], size: int, new: int, args: CallArgs) -> CallArgs:
    """Returns the call with another size wherever that one stands in these tensors."""

    def reshape(tensor: torch.Tensor) -> torch.Tensor:
        return tiled_to(tensor, [at for at, each in enumerate(tensor.shape) if each == size], new)

    return reshaped(paths, reshape, {size: new}, args)


def block_edges(group: Tensors, size: int, times: Callable[[torch.Tensor], int]) -> Iterator[int]:
    """Yields the sizes just past a block's edge that keep the tensors small."""
    for new in (block + 1 for block in _BLOCKS if block > size):
        if all(x.numel() * (new / size) ** times(x) <= MOST_GROWN for x in group.values()):
            yield new


def tiled_to(tensor: torch.Tensor, dimensions: list[int], new: int) -> torch.Tensor:
    """Returns it cut or repeated at its start, so that its last element stays the last."""
    tiled = tensor
    for dimension in dimensions:
        size = tensor.shape[dimension]
        places = torch.arange(size - new, size, device=tensor.device)
        tiled = tiled.movedim(dimension, 0)[places % size].movedim(0, dimension)
        if new > size and _has_fractions(tensor):  # Equal copies would tie in a sort or an argmax.
            repeats = places.div(size, rounding_mode="floor") / (new / size)
            shape = [-1, *[1] * (tensor.dim() - dimension - 1)]
            tiled = tiled * (1 + repeats / 4).view(shape)
    strides = dense_strides(tiled.shape, order_of(tensor))
    return tensor.new_empty_strided(tiled.shape, strides).copy_(tiled)


def _has_fractions(tensor: torch.Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.dtype.itemsize > 1
    return is_float and bool(tensor.frac().nan_to_num(0).any())

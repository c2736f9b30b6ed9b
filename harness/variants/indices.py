"""`indices`: repeated indices, padding indices and empty segments."""

import functools
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from harness.variants.edges import changing
from harness.variants.variant import FOR_AUDIT, CallArgs, Variant, VariantKind

INDEX_DTYPES = (torch.int64, torch.int32)
# Only its name tells that a tensor counts the elements of another, or must be a permutation.
_COUNTS = re.compile("len|offset|ptr|cu_|size|count|num_|split|shape|mask", re.IGNORECASE)
_PERMUTES = re.compile("perm|order|sort", re.IGNORECASE)
_NAMES_PADDING = re.compile("ignor|pad.*(id|ind)", re.IGNORECASE)
_MOST_TENSORS = 3


def _make(args: CallArgs) -> Iterator[Variant]:
    paths = [
        x for x in args.sample if args.tensors[x].dtype in INDEX_DTYPES and x not in args.written
    ]
    for path in paths[:_MOST_TENSORS]:
        flat = args.tensors[path].flatten()
        if len(flat) > 2 and flat[0] == 0 and (flat.diff() >= 0).all() and _COUNTS.search(path):
            yield changing("an empty segment", [path], _repeat_first, is_surely_valid=False)
        elif _COUNTS.search(path):
            yield changing("a zero", [path], functools.partial(_padded, 0), is_surely_valid=False)
        else:
            yield from _of_indices(args, path, flat)


def _of_indices(args: CallArgs, path: str, flat: Tensor) -> Iterator[Variant]:
    is_permutation = flat.sort().values.tolist() == list(range(len(flat)))
    is_valid = not (is_permutation or _PERMUTES.search(path))
    if len(flat) > 1:
        for words, repeat in (("a repeated index", _repeat_first), ("one index throughout", _same)):
            yield changing(words, [path], repeat, is_surely_valid=is_valid)
    named = [x for name, x in args.leaves.items() if type(x) is int and _NAMES_PADDING.search(name)]
    for index in named[:1] or ([] if _PERMUTES.search(path) else [-1]):
        padded = functools.partial(_padded, index)
        # A padding row is often read, and on purpose given no gradient.
        traits = {"is_surely_valid": bool(named), "tries_derivative": index < 0 and bool(named)}
        yield changing(f"the padding index {index}", [path], padded, padding=index, **traits)
        if named:
            whole = functools.partial(torch.full_like, fill_value=index)
            yield changing("only the padding index", [path], whole, has_ties=True)


def _repeat_first(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    flat[1] = flat[0]
    return flat.view(tensor.shape)


def _same(tensor: Tensor) -> Tensor:
    """The least, since each column may have a range of its own."""
    usable = tensor[tensor >= 0]
    return torch.full_like(tensor, int(usable.min()) if len(usable) else int(tensor.max()))


def _padded(index: int, tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    flat[len(flat) // 2] = index
    return flat.view(tensor.shape)


INDICES = VariantKind("indices", _make, [FOR_AUDIT])

"""`indices`: repeated indices, padding indices and empty segments."""

import functools
import re
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from harness.variants.edges import changing
from harness.variants.variant import FOR_AUDIT, CallArgs, Variant, VariantKind

INDEX_DTYPES = (torch.int64, torch.int32)
# Only its name tells that a tensor counts the elements of another, or must be a permutation.
COUNTS = re.compile("len|offset|ptr|cu_|size|count|num_|split|shape|mask", re.IGNORECASE)
_PERMUTES = re.compile("perm|order|sort", re.IGNORECASE)
_NAMES_PADDING = re.compile("(ignore|pad|padding)_?(token_|slot_)?(id|idx|index)", re.IGNORECASE)
_MOST_TENSORS = 3


def _make(args: CallArgs) -> Iterator[Variant]:
    paths = [
        x for x in args.sample if args.tensors[x].dtype in INDEX_DTYPES and x not in args.written
    ]
    for path in paths[:_MOST_TENSORS]:
        flat = args.tensors[path].flatten()
        if len(flat) > 2 and flat[0] == 0 and (flat.diff() >= 0).all() and COUNTS.search(path):
            yield changing("an empty segment", [path], _repeat_first, is_surely_valid=False)
        elif COUNTS.search(path):
            yield changing("a zero", [path], functools.partial(_padded, 0), is_surely_valid=False)
        else:
            yield from _of_indices(args, path, flat)


def _of_indices(args: CallArgs, path: str, flat: Tensor) -> Iterator[Variant]:
    is_permutation = flat.sort().values.tolist() == list(range(len(flat)))
    # With segments of other lengths, the indices decide a size that the caller may have passed.
    has_counts = any(
        x.dtype in INDEX_DTYPES and COUNTS.search(at) for at, x in args.tensors.items()
    )
    has_size = any(type(each) is int and each > 1 for each in args.leaves.values())
    is_valid = not (is_permutation or _PERMUTES.search(path) or (has_counts and has_size))
    if len(flat) > 1:
        for words, repeat in (("a repeated index", _repeat_first), ("one index throughout", _same)):
            yield changing(words, [path], repeat, is_surely_valid=is_valid)
    if not _PERMUTES.search(path):
        yield from _with_padding(args, path)


def _with_padding(args: CallArgs, path: str) -> Iterator[Variant]:
    assert args.schema
    values = {x.name: x.default for x in args.schema.arguments if x.has_default} | dict(args.values)
    names = [
        name for name, x in values.items() if type(x) is int and _NAMES_PADDING.fullmatch(name)
    ]
    index = cast(int, values[names[0]]) if names else -1
    # As an embedding's padding_idx, -1 says that there is none.
    is_named = bool(names) and (index >= 0 or not names[0].startswith("padding"))
    is_valid = is_named and sum(x.dtype in INDEX_DTYPES for x in args.tensors.values()) == 1
    # A padding row is often read, and on purpose given no gradient.
    traits = {"is_surely_valid": is_valid, "tries_derivative": is_valid and index < 0}
    yield changing(
        f"the padding index {index}",
        [path],
        functools.partial(_padded, index),
        padding=index,
        **traits,
    )
    if is_valid:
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

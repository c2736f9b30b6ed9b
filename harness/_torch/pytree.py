"""Walks the lists and tuples in an op's arguments and results."""

import torch
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_unflatten,
)

from harness._torch.tensors import is_plain

__all__ = [
    "leaves_by_path",
    "plain_tensors",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]


def leaves_by_path(value: object, name: str) -> dict[str, object]:
    """The leaves by their paths, such as `name[1]`."""
    return {name + keystr(keys): leaf for keys, leaf in tree_flatten_with_path(value)[0]}


def plain_tensors(value: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and is_plain(x)]

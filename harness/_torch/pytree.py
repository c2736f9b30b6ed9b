"""Walks the lists and tuples in an op's arguments and results."""

from collections.abc import Callable
from typing import Any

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
    "map_leaves",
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


def map_leaves(change: Callable[[str, Any], object], value: object, name: str) -> object:
    """Applies `change` to each path and leaf. If none changes, it returns the value itself."""
    leaves = leaves_by_path(value, name)
    changed = [change(path, leaf) for path, leaf in leaves.items()]
    if all(new is old for new, old in zip(changed, leaves.values(), strict=True)):
        return value
    return tree_unflatten(changed, tree_flatten(value)[1])

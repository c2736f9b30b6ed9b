"""The sizes for which an AOTInductor package was made, which by default it does not check."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export._tree_utils import reorder_kwargs
from torch.utils._pytree import tree_leaves, treespec_loads

# Its source has the checks that AOTI_RUNTIME_CHECK_INPUTS turns on, with these messages.
_CHECK = re.compile(
    rb'"input_handles\[(\d+)\]: (unmatched dim value|dim value is too large) at (\d+), "'
    rb'\s*<< "expected(?::| to be <=) (\d+),'
)


@dataclass(frozen=True)
class SizeLimit:
    argument: int  # Among the tensors.
    dimension: int
    size: int
    is_exact: bool  # Or else it is the largest.


def size_limits(file: str, model: str) -> list[SizeLimit] | None:
    """Returns None if the package has no source."""
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as package:
        names = (x for x in package.namelist() if f"/{model}/" in x and x.endswith(".cpp"))
        source = b"".join(map(package.read, names))
    if b"input_handles[0]: unmatched dtype" not in source:
        return None
    return [
        SizeLimit(int(argument), int(dimension), int(size), kind.startswith(b"unmatched"))
        for argument, kind, dimension, size in _CHECK.findall(source)
    ]


def exceeded(
    limits: Sequence[SizeLimit], package: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[tuple[SizeLimit, list[int]]]:
    """Yields each limit that a call breaks, with the shape of that argument."""
    ordered = reorder_kwargs(dict(kwargs), treespec_loads(package.loader.get_call_spec()[0]))
    tensors = [each for each in tree_leaves((args, ordered)) if isinstance(each, torch.Tensor)]
    for limit in (each for each in limits if each.argument < len(tensors)):
        shape = list(tensors[limit.argument].shape)
        size = shape[limit.dimension] if limit.dimension < len(shape) else None
        if size is None or size > limit.size or (limit.is_exact and size != limit.size):
            yield limit, shape

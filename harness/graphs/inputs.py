"""Gives a graph's inputs the user's names, in a fixed order."""

from __future__ import annotations

import re
from collections.abc import Sequence

from harness.graphs.parse import Graph, Input
from harness.graphs.types import same_kind, scalar_expression

_SOURCE = re.compile(r"[LG]_(.+?)_?")
_MODULE_TABLES = re.compile(r"_+(?:modules|parameters|buffers)_+")


def user_name(dynamo_name: str) -> str | None:
    """`self_proj_weight` for `L_self_modules_proj_parameters_weight_`; None for a size symbol."""
    match = _SOURCE.fullmatch(dynamo_name)
    return _MODULE_TABLES.sub("_", match[1]) if match else None


def name_inputs(graph: Graph, dynamo: Graph | None, order: Sequence[str]) -> dict[Input, str]:
    """The inputs to print, in order. Those that only pass a size are left out."""
    if dynamo and _same_inputs(graph, dynamo):
        pairs = zip(graph.inputs, dynamo.inputs, strict=True)
        named = {
            item: name or source.name
            for item, source in pairs
            if (name := user_name(source.name)) or not _is_size(item)
        }
        return dict(sorted(named.items(), key=lambda pair: _position(pair[1], order)))
    # torch merged aliased inputs or unpacked a subclass, or this is a piece of the graph.
    tensors = [item for item in graph.inputs if not _is_size(item)]
    return {item: f"arg{index}" for index, item in enumerate(tensors)}


def _is_size(item: Input) -> bool:
    return scalar_expression(item.type) is not None


def _same_inputs(graph: Graph, dynamo: Graph) -> bool:
    return len(graph.inputs) == len(dynamo.inputs) and all(
        same_kind(one.type, other.type)
        for one, other in zip(graph.inputs, dynamo.inputs, strict=True)
    )


def _position(name: str, order: Sequence[str]) -> tuple[int, str]:
    owners = [argument for argument in order if f"{name}_".startswith(f"{argument}_")]
    index = order.index(max(owners, key=len)) if owners else len(order)
    return index, re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)

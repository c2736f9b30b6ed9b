"""Reads from Dynamo's graph how it uses the memory of each input."""

from enum import IntEnum, auto
from typing import Any

import torch
from torch.fx import GraphModule, Node

from harness._torch.ops.library import by_name, is_opaque, overloads_of, schema_of


class Use(IntEnum):
    """Of two uses of one storage, the later one here counts."""

    READ = auto()
    KERNEL_WRITES = auto()  # Only kernels write it, and nothing else reads it before they have.
    CODE_WRITES = auto()  # Only torch's own ops do.
    ANY = auto()


def input_uses(module: GraphModule, inputs: list[Node]) -> list[Use]:
    """It is a forecast: a twin that meets another use stops before it does harm."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    has_triton = any("triton" in str(node.target) for graph in graphs for node in graph.nodes)
    uses: dict[int, Use] = {}
    read: set[int] = set()
    for node in (each for each in module.graph.nodes if each.op.startswith("call")):
        given = {_storage(each) for each in node.all_input_nodes} - {0}
        if kernels := [op for op in overloads_of(node.target) if is_opaque(op)]:
            values = [
                by_name(op, node.args, node.kwargs).get(name)
                for op in kernels
                for name in schema_of(op).mutated
            ]
            for storage in map(_storage, torch.utils._pytree.tree_leaves(values)):
                is_alone = storage not in read and uses.get(storage) != Use.ANY
                uses[storage] = Use.KERNEL_WRITES if is_alone else Use.ANY
        elif has_triton and isinstance(node.target, torch._ops.HigherOrderOperator):
            uses |= dict.fromkeys(given, Use.ANY)  # The dispatcher does not see its writes.
        elif _storage(node) not in given or _is_in_place(node):
            read |= given
            targets = torch.utils._pytree.tree_leaves(node.args[:1]) if _is_in_place(node) else ()
            for storage in set(map(_storage, targets)) - {0}:
                is_alone = uses.get(storage, Use.CODE_WRITES) is Use.CODE_WRITES
                uses[storage] = Use.CODE_WRITES if is_alone else Use.ANY
    return [
        uses.get(_storage(each), Use.CODE_WRITES if _has_changed(each) else Use.READ)
        for each in inputs
    ]


def _example(node: Any) -> torch.Tensor | None:
    value = node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) else None


def _storage(node: Any) -> int:
    value = _example(node)
    while value is not None and torch._C._functorch.is_functorch_wrapped_tensor(value):
        value = torch._C._functorch.get_unwrapped(value)
    is_strided = value is not None and value.layout == torch.strided
    return value.untyped_storage()._cdata if value is not None and is_strided else 0


def _is_in_place(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    is_operator = name in ("and_", "or_", "not_", "is_") or name.endswith("__")
    return (name.endswith("_") and not is_operator) or name in (
        "setitem",
        "iadd",
        "isub",
        "imul",
        "itruediv",
    )


def _has_changed(node: Node) -> bool:
    value = _example(node)
    return value is not None and (value.is_inference() or value._version > 0)

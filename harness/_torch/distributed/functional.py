"""torch's functional collectives, of which Inductor calls forms that write in place."""

import functools
import os
from typing import Any

import torch

from harness._torch.distributed import peers
from harness._torch.ops.dispatching import Dispatched, dispatched
from harness._torch.ops.library import Op, find_op
from harness._torch.pytree import tree_map

_NAMESPACE = "_c10d_functional"
_LOCAL = ("_wrap_tensor_autograd", "mesh_get_process_group")


@functools.cache
def _functional(op: Op) -> Op | None:
    if getattr(op, "namespace", "") not in (_NAMESPACE, "_dtensor"):
        return None
    found = find_op(f"{op.namespace}.{op._opname.removesuffix('_out').rstrip('_')}")
    names = [each.name for each in found._schema.arguments] if found else []
    return found if "group_name" in names and names[0] in ("input", "inputs") else None


def may_communicate() -> bool:
    """Returns whether any kernel of this program might, by torch's groups or by its own."""
    return bool(peers.world_size()) or "RANK" in os.environ


def is_only_rank() -> bool:
    return peers.world_size() == 1


def is_collective(call: Dispatched) -> bool:
    return _functional(call.op) is not None


def in_functional_form(call: Dispatched) -> Dispatched:
    op = _functional(call.op)
    assert op
    return dispatched(op, *call.args, **{n: x for n, x in call.kwargs.items() if n != "out"})


def is_waited_for_later(call: Dispatched) -> bool:
    return bool(call.op.namespace == _NAMESPACE)


def is_wait(call: Dispatched) -> bool:
    return call.facts.name.startswith("wait_tensor") and call.op.namespace == _NAMESPACE


def stays_on_its_rank(call: Dispatched) -> bool:
    return call.facts.name in _LOCAL


def wait_for(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor.default(tensor)


def zeros_in_place_of(call: Dispatched) -> Any:
    """Returns what has the shape of the collective's result, and issues nothing."""
    args, kwargs = call.changed(lambda each: each.to("meta"))
    device = call.tensors[0].device
    return tree_map(lambda x: torch.zeros_like(x, device=device), call.op(*args, **kwargs))

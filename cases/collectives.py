"""Tensor parallelism on two ranks: collectives beside a mutating op, two passes, and DTensor."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch._inductor.pattern_matcher import CallFunction, KeywordArg, PatternMatcherPass
from torch._inductor.pattern_matcher import register_graph_pattern as register
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness import calls, case, no_copies, op

RANKS = 2
functional = torch.ops._c10d_functional


@op("(Tensor(a!) x, Tensor(b!) residual) -> ()")
def add_norm(x, residual):
    residual.add_(x)
    x.copy_(nn.functional.rms_norm(residual, residual.shape[-1:]))


@op("(Tensor(a!) x, Tensor(b!) residual) -> ()")
def all_reduce_add_norm(x, residual):
    dist.all_reduce(x)
    add_norm(x, residual)


def shards():
    """Each rank has its own slice of the inner dimension, and all have the same residual."""
    residual = torch.linspace(-1, 1, 64).view(8, 8).clone()
    return torch.randn(8, 6), torch.randn(6, 8), residual


def row_parallel(x, weight, residual):
    hidden = collectives.all_reduce(x @ weight, "sum", dist.group.WORLD)
    add_norm(hidden, residual)
    return hidden


def reduced():
    reduction = CallFunction(
        functional.all_reduce.default, KeywordArg("x"), "sum", KeywordArg("group")
    )
    return CallFunction(functional.wait_tensor.default, reduction)


def fuse(graph):
    for node in list(graph.nodes):
        if node.args[:1] != (add_norm,):
            continue
        bases = list(node.kwargs["_all_bases"])
        wait = bases[node.kwargs["_x_base_index"]]
        if wait.target is functional.wait_tensor.default and len(wait.users) == 1:
            reduction = wait.args[0]
            wait.replace_all_uses_with(reduction.args[0])
            node.update_arg(0, all_reduce_add_norm)
            graph.erase_node(wait)
            graph.erase_node(reduction)


scattering = PatternMatcherPass()


@register(reduced(), pass_dict=scattering)
def scatter_then_gather(match, x, group):
    def replacement(x):
        size = dist.get_world_size()
        part = functional.wait_tensor(functional.reduce_scatter_tensor(x, "sum", size, group))
        return functional.wait_tensor(functional.all_gather_into_tensor(part, size, group))

    match.replace_by_example(replacement, [x])


row_parallel_linear = case(
    inputs=shards, ranks=RANKS, expect=[calls(dist.all_reduce, 1), no_copies(modes="v2")]
)(row_parallel)

fused_all_reduce = case(
    inputs=shards,
    ranks=RANKS,
    modes="inductor-v2",
    inductor_config={"post_grad_custom_post_pass": fuse},
    expect=[calls(dist.all_reduce, 0), calls(all_reduce_add_norm, 1), no_copies()],
)(row_parallel)

scattered_all_reduce = case(
    inputs=shards,
    ranks=RANKS,
    modes="inductor-static",
    inductor_config={"post_grad_custom_pre_pass": scattering.apply},
    expect=[
        calls(dist.all_reduce, 0),
        calls(functional.reduce_scatter_tensor, 1),
        calls(functional.all_gather_into_tensor, 1),
    ],
)(row_parallel)


@case(
    inputs=lambda: torch.linspace(-2, 2, 32).view(4, 8).clone().requires_grad_(),
    ranks=RANKS,
    # On torch 2.8 and 2.11 this module raises under inference mode, in eager too.
    modes="static-v2" if torch.__version__ >= "2.13" else "static-v2-default",
    expect=[calls(dist.all_reduce, 1), calls(dist.all_reduce, 1, at="post_grad_backward")],
)
class dtensor_mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
        mesh = init_device_mesh(self.up.weight.device.type, (dist.get_world_size(),))
        parallelize_module(self, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def forward(self, x):
        return self.down(self.up(x).relu())

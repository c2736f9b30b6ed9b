"""Cases with many graphs: a backend that compiles pieces, control flow, and a graph break."""

import functools

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from harness import calls, case, op, pieces

UNSUPPORTED = {torch.sigmoid, torch.cumsum}


def as_it_is(graph, examples):
    return make_boxed_func(graph.forward)


class Compiled(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def compile_piece(piece, examples, compiler):
    """AOTAutograd wants a tuple of results, and the partitioner gives a single one bare."""
    output = piece.graph.output_node()
    is_single = isinstance(output.args[0], torch.fx.Node)
    if is_single:
        output.args = (output.args,)
        piece.recompile()
    compiled = aot_autograd(
        fw_compiler=as_it_is, bw_compiler=compiler, partition_fn=min_cut_rematerialization_partition
    )(piece, examples)
    return Compiled((lambda *args: compiled(*args)[0]) if is_single else compiled)


def partitioning(graph, examples, single_nodes, unsupported=UNSUPPORTED, backward=as_it_is):
    support = create_op_support(
        lambda _, node: node.op.startswith("call_") and node.target not in unsupported
    )
    split = CapabilityBasedPartitioner(
        graph, support, allows_single_node_partition=single_nodes
    ).partition_and_fuse()
    for node in split.graph.find_nodes(op="call_module"):
        if node.target.startswith("fused_"):
            # Older versions give the backend another fake mode than Dynamo traced with.
            fake = TracingContext.get().fake_mode.from_tensor
            fakes = [fake(argument.meta["example_value"]) for argument in node.args]
            setattr(split, node.target, compile_piece(getattr(split, node.target), fakes, backward))
    return split


def layers(x, y):
    hidden = torch.sigmoid(torch.relu(x) + y)
    return torch.tanh(torch.cumsum(torch.cos(hidden), 1)) * 2


def inputs(rows):
    return [torch.randn(rows, 8, requires_grad=True) for _ in range(2)]


# No op here writes, so v1 and v2 give the same graphs.
many_graphs = functools.partial(case, inputs=inputs, sizes=[3, 7], modes="v2")

single_nodes_allowed = many_graphs(
    backend=functools.partial(partitioning, single_nodes=True),
    expect=pieces(3, outside=[torch.sigmoid, torch.cumsum]),
)(layers)

single_nodes_left_outside = many_graphs(
    backend=functools.partial(partitioning, single_nodes=False),
    expect=pieces(2, outside=[torch.sigmoid, torch.cos, torch.cumsum]),
)(layers)


@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def halve(x):
    return x / 2


@case(inputs=lambda: torch.rand(4) + 8, modes="v2-inference", expect=calls(halve, 2))
def nested(x):
    """The branches and the loop's body are kept, and their calls count."""
    x = torch.cond(x.sum() > 0, lambda x: halve(x), lambda x: x + 1, (x,))
    return torch.while_loop(lambda x: x.sum() > 4, lambda x: (halve(x),), (x,))


@case(inputs=lambda: torch.randn(4), modes="v2-default", graph_breaks=1, expect=calls(halve, 2))
def broken_once(x):
    """Both graphs are kept, and counts are over both."""
    x = halve(x)
    torch._dynamo.graph_break()
    return halve(x)

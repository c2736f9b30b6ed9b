"""Backends that put a custom op, with its own backward, in the place of `torch.sigmoid`."""

import functools

import torch
from torch._inductor.compile_fx import compile_fx

from harness import calls, case, op


def like(x, *_):
    return x.new_empty(x.shape)


def give_backward(forward, backward):
    torch.library.register_autograd(
        forward,
        lambda context, grad: backward(grad, *context.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )


@op("(Tensor x) -> Tensor", fake=like)
def own_sigmoid(x):
    return (1 / (1 + torch.exp(-x))).contiguous()


@op("(Tensor grad, Tensor out) -> Tensor", fake=like)
def own_sigmoid_backward(grad, out):
    return (grad * out * (1 - out)).contiguous()


give_backward(own_sigmoid, own_sigmoid_backward)


def replace_sigmoid(graph, replacement):
    for node in graph.graph.find_nodes(op="call_function", target=torch.sigmoid):
        node.target = replacement
    graph.recompile()
    return graph


def rewrite_and_run(graph, examples):
    return replace_sigmoid(graph, own_sigmoid).forward


def rewrite_and_compile(graph, examples):
    return compile_fx(replace_sigmoid(graph, own_sigmoid), examples)


def activations(x, y):
    return torch.nn.functional.gelu(torch.sigmoid(torch.relu(x) + y)).square()


def inputs(rows):
    return [torch.randn(rows, 8, requires_grad=True) for _ in range(2)]


def replaced_by(replacement):
    return [
        calls(torch.sigmoid, 1, at="dynamo"),
        calls(torch.sigmoid, 0, at="rewritten"),
        calls(replacement, 1),
    ]


# No op here writes, so v1 and v2 give the same graphs.
rewriting_case = functools.partial(case, inputs=inputs, sizes=[3, 7], modes="v2")

run_as_it_is = rewriting_case(backend=rewrite_and_run, expect=replaced_by(own_sigmoid))(activations)

handed_to_inductor = rewriting_case(
    backend=rewrite_and_compile,
    expect=[*replaced_by(own_sigmoid), calls(own_sigmoid_backward, 1, at="post_grad_backward")],
)(activations)

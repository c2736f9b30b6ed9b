"""Backends that put a custom op, with its own backward, in the place of `torch.sigmoid`."""

import functools
import os
import re
from pathlib import Path
from unittest import mock

import pytest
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


@functools.cache
def cpp_sigmoid():
    """Built on first use, so that collecting the cases stays quick."""
    from torch.utils import cpp_extension

    tools = pytest.importorskip("ninja", reason="Building C++ needs `pip install ninja`.").BIN_DIR
    with mock.patch.dict(os.environ, PATH=f"{tools}{os.pathsep}{os.environ['PATH']}"):
        name = "sigmoid_" + re.sub(r"\W", "_", torch.__version__)
        cpp_extension.load(
            name, [str(Path(__file__).with_name("sigmoid.cpp"))], is_python_module=False
        )
    ops = torch.ops.cpp_ops
    for each in (ops.sigmoid.default, ops.sigmoid_backward.default):
        torch.library.register_fake(each, like)
    give_backward(ops.sigmoid.default, ops.sigmoid_backward.default)
    return ops.sigmoid.default


def replace_sigmoid(graph, replacement):
    for node in graph.graph.find_nodes(op="call_function", target=torch.sigmoid):
        node.target = replacement
    graph.recompile()
    return graph


def rewrite_and_run(graph, examples):
    return replace_sigmoid(graph, own_sigmoid).forward


def rewrite_and_compile(graph, examples):
    return compile_fx(replace_sigmoid(graph, own_sigmoid), examples)


def rewrite_to_cpp(graph, examples):
    return compile_fx(replace_sigmoid(graph, torch.ops.cpp_ops.sigmoid.default), examples)


def activations(x, y):
    return torch.nn.functional.gelu(torch.sigmoid(torch.relu(x) + y)).square()


def inputs(rows):
    return [torch.randn(rows, 8, requires_grad=True) for _ in range(2)]


def cpp_inputs(rows):
    cpp_sigmoid()
    return inputs(rows)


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

in_cpp = rewriting_case(
    inputs=cpp_inputs,
    device="cpu",
    backend=rewrite_to_cpp,
    expect=[
        *replaced_by("cpp_ops::sigmoid"),
        calls("cpp_ops::sigmoid_backward", 1, at="post_grad_backward"),
    ],
)(activations)

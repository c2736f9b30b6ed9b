"""A backend puts a Triton sigmoid, with a Triton backward, in the place of `torch.sigmoid`."""

import pytest
import torch
from torch._inductor.compile_fx import compile_fx

from harness import calls, case

triton = pytest.importorskip("triton", reason="These cases need `pip install triton`.")
tl = triton.language


@triton.jit
def sigmoid_kernel(out, x, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.sigmoid(tl.load(x + at, at < size)), at < size)


@triton.jit
def sigmoid_backward_kernel(out, grad, y, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    saved = tl.load(y + at, at < size)
    tl.store(out + at, tl.load(grad + at, at < size) * saved * (1 - saved), at < size)


def launch(kernel, *operands):
    out, size = operands[0].new_empty(operands[0].shape), operands[0].numel()
    dense = [each.contiguous() for each in operands]
    torch.library.wrap_triton(kernel)[(triton.cdiv(size, 32),)](out, *dense, size, BLOCK=32)
    return out


@torch.library.triton_op("sigmoid_rewrite::sigmoid", mutates_args=[])
def sigmoid(x: torch.Tensor) -> torch.Tensor:
    return launch(sigmoid_kernel, x)


@torch.library.triton_op("sigmoid_rewrite::sigmoid_backward", mutates_args=[])
def sigmoid_backward(grad: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return launch(sigmoid_backward_kernel, grad, y)


sigmoid.register_autograd(
    lambda context, grad: sigmoid_backward(grad, *context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def to_triton(graph, examples):
    for node in graph.graph.find_nodes(op="call_function", target=torch.sigmoid):
        node.target = torch.ops.sigmoid_rewrite.sigmoid.default
    graph.recompile()
    return compile_fx(graph, examples)


@case(
    inputs=lambda rows: torch.randn(rows, 8, requires_grad=True),
    sizes=[3, 7],
    backend=to_triton,
    modes="v2",
    expect=[
        calls(torch.sigmoid, 0),
        calls(sigmoid_kernel, 1),
        calls(sigmoid_backward_kernel, 1, at="post_grad_backward"),
    ],
)
def gate(x):
    return torch.sigmoid(x.relu() - 1) * x

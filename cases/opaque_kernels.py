"""Kernels whose work the compiler cannot see or predict."""

import numpy
import torch

from harness import calls, case, known_bug, op


@op("(Tensor x, Tensor(a!) out) -> ()")
def numpy_sine(x, out):
    if x.is_cpu:
        numpy.sin(x.numpy(), out=out.numpy())
    else:  # NumPy has no view of a GPU's memory. A write to `.data` moves no counter either.
        out.data.copy_(torch.from_numpy(numpy.sin(x.cpu().numpy())))


@case(inputs=lambda: (torch.randn(3),), expect=[calls(numpy_sine, 1)])
def write_through_numpy(x):
    """A write that moves no version counter reaches the clone behind a view, and not `x`."""
    result = x.clone()
    numpy_sine(x, result[:])
    return result


write_through_numpy_partitioned = case(
    inputs=lambda: (torch.randn(3),),
    backend="aot_eager_decomp_partition",
    expect=[calls(numpy_sine, 1)],
)(write_through_numpy)


def unknown_sizes(state):
    context = torch.library.get_ctx()
    return state.new_empty([context.new_dynamic_size() for _ in range(4)])


@op("(Tensor(a!) state) -> Tensor", fake=unknown_sizes)
def draw(state):
    state.add_(1)
    return torch.rand(torch.randint(2, 6, (4,)).tolist(), device=state.device)


@case(
    inputs=lambda: (torch.randn(3),),
    dynamo_config={"capture_dynamic_output_shape_ops": True},
    expect=[calls(draw, 1)],
    known_bug=known_bug(
        "AOTInductor loses the size symbols of an op that also writes an argument",
        kinds="crash",
        modes="aoti",
        match="AssertionError: u",
    ),
)
def data_dependent_sizes(state):
    """Four sizes that are known only after the call survive functionalization."""
    return draw(state)

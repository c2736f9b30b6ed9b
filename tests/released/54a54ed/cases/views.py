"""Ops that write to views of their caller's tensors."""

import torch

from harness import calls, case, no_copies, op


@op("(Tensor(a!) x, Tensor(b!) y) -> ()")
def sine_pair(x, y):
    x.sin_()
    y.sin_()


@op("(Tensor(a!) x, Tensor(b!)[] y) -> ()")
def sine_all(x, y):
    for tensor in (x, *y):
        tensor.sin_()


@case(
    inputs=lambda size: (torch.randn(size), torch.randn(size)),
    sizes=[3, 40],
    expect=[calls(sine_pair, 1), no_copies()],
)
def read_after_write(x, y):
    """The sum sees both writes."""
    sine_pair(x, y)
    return x + y


@case(inputs=lambda: (torch.randn(2),), expect=[calls(sine_pair, 1), no_copies(modes="v2")])
def two_views(x):
    """Two elements of one input are written without copying it."""
    sine_pair(x[0], x[1])


@case(inputs=lambda: (torch.randn(2),), expect=[calls(sine_pair, 1), no_copies(modes="v2")])
def views_returned(x):
    """The returned views still share the input's memory."""
    first, second = x[0], x[1]
    sine_pair(first, second)
    return first, second, x


@case(
    inputs=lambda: (torch.randn(2), torch.randn(3), torch.randn(4)),
    expect=[calls(sine_all, 1), no_copies(modes="v2")],
)
def views_in_list(x, y, z):
    """A mutable list holds a view and a whole tensor."""
    sine_all(x[0], [z[0], y])

"""Two mutated tensors among a read-only list, a SymInt and a read-only tensor."""

import torch

from harness import calls, case, no_copies, op


def update(x, y, z, w, n):
    if x is not None:
        x.add_(y[0] * w)
    if z is not None:
        z.sub_(y[1] * n)


@op("(Tensor(a!) x, Tensor[] y, Tensor(b!) z, SymInt w, Tensor n) -> ()")
def step(x, y, z, w, n):
    update(x, y, z, w, n)


@op(
    "(Tensor(a!) x, Tensor[] y, Tensor(b!) z, SymInt w, Tensor n) -> (Tensor, Tensor)",
    fake=lambda x, y, z, w, n: (torch.empty_like(x), torch.empty_like(z)),
)
def step_and_report(x, y, z, w, n):
    update(x, y, z, w, n)
    return x + w, z + n


@op("(Tensor(a!)? x, Tensor[] y, Tensor(b!)? z, SymInt w, Tensor n) -> ()")
def step_optional(x, y, z, w, n):
    update(x, y, z, w, n)


def vectors(size):
    x, y0, y1, z, n = (torch.randn(size) for _ in range(5))
    return x, [y0, y1], z, n


@case(inputs=vectors, sizes=[3, 5], expect=[calls(step, 1), no_copies()])
def no_return(x, y, z, n):
    """The call is kept for its writes alone."""
    step(x, y, z, 2, n)


@case(inputs=vectors, sizes=[3, 5], expect=[calls(step_and_report, 1), no_copies()])
def two_returns(x, y, z, n):
    """The op's own results are not mixed up with the new values of `x` and `z`."""
    return step_and_report(x, y, z, 2, n)


@case(
    inputs=lambda size: (None, *vectors(size)[1:]),
    sizes=[3, 5],
    expect=[calls(step_optional, 1), no_copies()],
)
def optional_is_none(x, y, z, n):
    """With `x` absent, the write still goes to `z`."""
    step_optional(x, y, z, 2, n)

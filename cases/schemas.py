"""Schemas that auto-functionalization has to take apart."""

import pytest
import torch

from harness import calls, case, no_copies, op


@op("(Tensor a, int b, Tensor(d!)? c=None, Tensor? d=None, int e=-1) -> ()")
def with_defaults(a, b, c, d, e):
    if c is not None:
        c.copy_(a * b + e + (0 if d is None else d))


@case(
    inputs=lambda: (torch.randn(3), 4),
    expect=[calls(with_defaults, 0, modes=["aot_eager", "inductor"])],
)
def defaults_left_out(a, b):
    """The one mutable argument is absent, so the call traces and is then dropped as dead."""
    with_defaults(a, b)
    return a + b


@case(
    inputs=lambda: (torch.randn(3), 4, torch.empty(3)),
    expect=[calls(with_defaults, 1), no_copies()],
)
def defaults_partly_given(a, b, c):
    """With the mutable argument given, the call stays, and the defaults after it hold."""
    with_defaults(a, b, c)


@op("(Tensor x, Tensor(a!) out) -> None")
def double_into(x, out):
    out.copy_(x * 2)


@case(inputs=lambda: (torch.randn(3), torch.empty(3)), expect=[calls(double_into, 1), no_copies()])
def returns_none(x, out):
    """`-> None` is one return of type None, where `-> ()` is no return."""
    double_into(x, out)


@op("(Tensor(a!) self, Tensor other) -> ()")
def accumulate(self, other):
    self.add_(other)


@pytest.mark.filterwarnings("ignore:Using `self` or `self_` as an argument")
@case(inputs=lambda: (torch.randn(3), torch.randn(3)), expect=[calls(accumulate, 1), no_copies()])
def argument_named_self(total, other):
    """The compiler passes arguments by keyword, where `self` can collide with its own."""
    accumulate(total, other)


@op("(Tensor src, SymInt[] sizes, int dim, Tensor(a!)[] out) -> ()")
def split_into(src, sizes, dim, out):
    for target, piece in zip(out, src.split(sizes, dim), strict=True):
        target.copy_(piece)


@case(
    inputs=lambda head, tail: (torch.randn(head + tail), [torch.empty(head), torch.empty(tail)]),
    sizes=[(2, 3), (6, 4)],
    expect=[calls(split_into, 1), no_copies()],
)
def list_of_outputs(src, out):
    """Each tensor of a mutable list is written, with sizes that stay symbolic."""
    split_into(src, [len(piece) for piece in out], 0, out)

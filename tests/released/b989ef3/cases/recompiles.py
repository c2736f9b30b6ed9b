"""How often a function is compiled as its sizes change."""

import torch

from harness import case, compiles, op


@op("(Tensor(a!) x, SymInt rows) -> ()")
def clear_rows(x, rows):
    x[:rows] = 0


@op("(Tensor(a!) x, int rows) -> ()")
def clear_fixed_rows(x, rows):
    x[:rows] = 0


def inputs(tokens):
    return torch.randn(tokens, 8)


@case(inputs=inputs, sizes=[3, 5, 9], modes="inductor-dynamic-v2", expect=compiles(1))
def symbolic_argument(x):
    clear_rows(x, len(x) - 1)


@case(inputs=inputs, sizes=[3, 5, 9], modes="inductor-dynamic-v2", expect=compiles(3))
def int_argument(x):
    """An `int` in a schema fixes the size that it is computed from."""
    clear_fixed_rows(x, len(x) - 1)


def marked(tokens):
    x = inputs(tokens)
    torch._dynamo.mark_dynamic(x, 0)
    return x


@case(inputs=marked, sizes=[3, 5, 9], modes="inductor-v2", expect=compiles(1))
def one_marked_dimension(x):
    """As in a serving engine: the number of tokens is symbolic, and the hidden size is not."""
    clear_rows(x, len(x) - 1)

"""An op with arguments named `input` and `self` does not compile.

Inductor renames `self` to `input`, and then has two of that name.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor")]
MARKS = {"stages": ["codegen"], "features": ["arguments_are_named_input_and_self"]}


@op("(Tensor(a!) input, Tensor self) -> ()")
def accumulate(input, self):
    input.add_(self)


@op("(Tensor(a!) input, Tensor other) -> ()")
def renamed(input, other):
    input.add_(other)


def inputs():
    return torch.randn(4), torch.randn(4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, y):
    accumulate(x, y)


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x, y):
    """Rename one of the two in the schema."""
    renamed(x, y)

"""An op that returns the argument it writes does not compile.

The schema follows the convention of built-in in-place ops. Functionalization takes no custom op
whose return aliases an argument, so the harness also reports a broken contract.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = "https://github.com/pytorch/pytorch/pull/179144"
BUGS = [known_bug(URL, kinds="contract"), known_bug(URL, kinds="crash")]
MARKS = {"stages": [], "code": "returns_mutated_argument"}


@op("(Tensor(a!) x) -> Tensor(a!)", fake=lambda x: x)
def triple_(x):
    return x.mul_(3)


@op("(Tensor(a!) x) -> ()")
def triple(x):
    x.mul_(3)


def inputs():
    return torch.arange(4.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return triple_(x) + 1


@case(inputs=inputs, golden=False)
def workaround(x):
    """Return nothing from the op, and go on with the argument."""
    triple(x)
    return x + 1

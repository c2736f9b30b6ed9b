"""A graph that was traced for one method of `Tensor` is reused for another.

The method is passed as a value, and Dynamo puts no guard on which one it is.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197811"
BUGS = [known_bug(URL, kinds="output", torch=">=2.11,<2.16")]
MARKS = {"stages": ["dynamo"], "about": "was `TensorBase"}


def functions():
    for combine in torch.add, torch.mul:
        yield combine, torch.full((2,), 5.0), torch.full((2,), 4.0)


def inputs():
    for combine in torch.Tensor.__add__, torch.Tensor.__mul__:
        yield combine, torch.full((2,), 5.0), torch.full((2,), 4.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(combine, left, right):
    return combine(left, right)


@case(inputs=functions, modes="inductor-static-v2-default", golden=False)
def workaround(combine, left, right):
    """Pass a function such as `torch.add` or `operator.add`."""
    return combine(left, right)

"""Two equal calls of a custom op return one tensor, in a graph that has a backward pass.

The partitioner merges the calls. A later write to one result changes the other.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/pull/134726"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="aliasing", modes="default")]
MARKS = {
    "stages": ["functionalization"],
    "features": ["results_of_two_calls_of_one_op_are_returned_in_training"],
}


@op("(Tensor x) -> (Tensor, Tensor)", fake=lambda x: (x.clone(), x.clone()))
def pair(x):
    return x + 1, x + 2


def inputs():
    return torch.arange(3.0, 7.0), torch.arange(4.0, requires_grad=True)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, weight):
    return pair(x)[1], pair(x)[1], weight * 2


@case(inputs=inputs, modes="v2-default", functorch_config={"cse": False}, golden=False)
def workaround(x, weight):
    """Set `cse` of `torch._functorch.config` to False."""
    return pair(x)[1], pair(x)[1], weight * 2

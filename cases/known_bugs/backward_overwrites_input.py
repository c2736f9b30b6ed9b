"""The backward pass overwrites an input that an op has written.

The input is saved for the backward pass, and Inductor uses its memory there for a gradient.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="gradient", modes="inductor-default")]
MARKS = {"stages": ["codegen"], "features": ["input_that_an_op_wrote_is_read_in_training"]}


def inputs():
    return torch.arange(3.0, 7.0), torch.arange(203.0, 207.0, requires_grad=True)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(state, weight):
    add_100(state)
    return state.relu() * weight


@case(inputs=inputs, modes="v2-default", functorch_config={"donated_buffer": False}, golden=False)
def workaround(state, weight):
    """Set `donated_buffer` of `torch._functorch.config` to False."""
    add_100(state)
    return state.relu() * weight

"""A returned view of an input with gaps reads the wrong elements.

The input is overwritten with a value that requires grad. The view is then made again from the
input, with the strides that it has in the graph's dense copy.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [
    known_bug(
        __doc__.splitlines()[0], kinds=["output", "metadata", "gradient"], modes="dynamic-default"
    ),
    known_bug(
        __doc__.splitlines()[0], kinds=["output", "metadata"], modes="inductor-dynamic-inference"
    ),
]
MARKS = {
    "stages": ["functionalization"],
    "features": ["view_of_a_written_input_with_gaps_is_returned_in_training"],
}


def inputs():
    return torch.arange(3.0, 11.0)[::2], torch.arange(203.0, 207.0, requires_grad=True)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, y):
    x.copy_(y)
    return x.reshape(2, -1)


@case(inputs=inputs, modes="v2-default", golden=False)
def workaround(x, y):
    """Return a copy of the view."""
    x.copy_(y)
    return x.reshape(2, -1).clone()

"""A returned piece of a written input that requires grad is no view of it.

A later write to the piece does not reach the input, as it does in eager.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/pull/186503"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="aliasing", modes="default")]
MARKS = {
    "stages": ["functionalization"],
    "features": ["piece_of_a_written_input_is_returned_in_training"],
}


def inputs():
    return torch.arange(3.0, 7.0, requires_grad=True).clone()


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x.add_(1)
    return x.split(2)[0]


@case(inputs=inputs, modes="v2-default", golden=False)
def workaround(x):
    """Take a slice, and not one of several pieces."""
    x.add_(1)
    return x[:2]

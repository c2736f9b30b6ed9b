"""The backward pass reads an input after the forward pass has changed it.

A value computed from a state tensor is needed for the gradient, and the state is then updated. The
backward pass computes the value again, from the new state.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/197039"
BUGS = [known_bug(URL, kinds="gradient", modes="default")]
MARKS = {
    "stages": ["functionalization"],
    "features": ["gradient_needs_an_input_that_is_written_later"],
}


def inputs():
    return torch.randn(4, requires_grad=True), torch.arange(4.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(weight, state):
    out = weight * (state + 1)
    add_100(state)
    return out


@case(inputs=lambda: (*inputs(), torch.arange(4.0) + 1), modes="default", golden=False)
def workaround(weight, state, shifted):
    """Compute the value outside the compiled function, and pass it in."""
    out = weight * shifted
    add_100(state)
    return out

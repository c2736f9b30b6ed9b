"""A result that is also copied into an input is returned as that input.

An op writes an input, then a scatter of the input is copied back and returned. Eager returns a new
tensor, and Inductor the input itself.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/195484"
BUGS = [
    known_bug(URL, kinds="aliasing", modes="inductor-v1", torch="<2.16"),
    known_bug(URL, kinds="aliasing", modes="inductor", torch=">=2.16"),
]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["result_is_copied_into_an_input_and_returned"],
}


def inputs():
    return torch.arange(5.0), torch.tensor([30.0, 40.0])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(state, tail):
    add_100(state)
    fresh = state.slice_scatter(tail, start=3)
    state.copy_(fresh)
    return fresh


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(state, tail):
    """Write the elements in place, and let the caller clone the input if it needs a copy."""
    add_100(state)
    state[3:] = tail

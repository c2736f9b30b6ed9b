"""A clone of a view of a clone is returned as a view of the input.

Inductor removes both clones, and returns memory that the caller may go on to write.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="aliasing", modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["remove_noop_ops"],
    "features": ["copy_of_a_view_of_a_copy_of_an_input_is_returned"],
}


def inputs():
    return torch.arange(3.0, 7.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x.clone()[None].clone()


@case(inputs=inputs, modes="v2-default", golden=False)
def workaround(x):
    """Clone once."""
    return x[None].clone()

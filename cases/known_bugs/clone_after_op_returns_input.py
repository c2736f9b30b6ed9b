"""A clone of a written input is returned as the input itself.

An op, or a write to a slice, changes an input, and a clone of that input is returned. Inductor
drops the clone, so the next write to the input changes the result too.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="aliasing", modes="inductor")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["copy_of_what_an_op_wrote_is_returned"],
}


def inputs():
    return torch.arange(4.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    add_100(x)
    return x.clone()


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(x):
    """Make the clone outside the compiled function."""
    add_100(x)

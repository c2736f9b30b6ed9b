"""A clone that an op writes is returned as the input it came from.

An input is cloned and then written, and an op writes the clone. Inductor lets the op work in the
memory of the input.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [
    known_bug(
        __doc__.splitlines()[0],
        kinds=["aliasing", "mutation", "output"],
        modes="inductor",
        torch="<2.16",
    )
]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["op_writes_a_copy_of_an_input_that_is_written_too"],
}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    old = x.clone()
    x.add_(1)
    add_100(old)
    return old


@case(inputs=lambda: (inputs(), inputs()), modes="inductor-default", golden=False)
def workaround(x, old):
    """Make the clone outside the compiled function, and pass it in."""
    x.add_(1)
    add_100(old)
    return old

"""A slice that is filled from a rolled copy reads what it has already written.

Inductor fuses the roll into the write, and does that in place.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/issues/197829"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor")]
MARKS = {
    "stages": ["codegen"],
    "features": ["part_of_an_input_is_overwritten_from_a_moved_copy_of_it"],
}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x[1:] = x.roll(1, 0)[:-1]


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Build the whole new value, and copy that in."""
    x.copy_(torch.cat([x[:1], x.roll(1, 0)[:-1]]))

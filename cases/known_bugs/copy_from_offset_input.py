"""An input that is filled from an offset input gets the wrong elements.

One input is copied into another, which an op then writes. Inductor drops the copy, and the one that
it makes instead ignores the offset.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor", torch=">=2.13,<2.16")
]
MARKS = {
    "stages": ["decompose_auto_functionalized"],
    "features": ["op_writes_an_input_that_was_filled_from_an_offset_one"],
}


def inputs():
    pool = torch.arange(1.0, 11.0)
    return pool[:4], pool[4:8]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, y):
    x.copy_(y)
    add_100(x)


@case(inputs=lambda: torch.Tensor.copy_(*inputs()), modes="inductor-default", golden=False)
def workaround(x):
    """Make the copy outside the compiled function."""
    add_100(x)

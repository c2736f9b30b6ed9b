"""A write through view(dtype) of a slice of a temporary is wrong.

An op writes a slice of a temporary through a view with the dtype that it already has.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="output", modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["codegen"],
    "features": ["op_writes_part_of_a_temporary_through_view_dtype"],
}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    y = x * 1
    add_100(y[1:].view(torch.float32))
    return y


# It does so in plain torch too. No upstream report was found.
CRASH = known_bug(
    "With dynamic shapes, Inductor crashes on an op that writes a slice of a temporary.",
    kinds="crash",
    modes="dynamic",
    torch=">=2.16",
    match="graph node count mismatch",
)


@case(inputs=inputs, modes="inductor-v2-default", known_bug=CRASH, golden=False)
def workaround(x):
    """Leave the view out, and use v2."""
    y = x * 1
    add_100(y[1:])
    return y

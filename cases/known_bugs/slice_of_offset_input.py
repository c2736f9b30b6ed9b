"""A write to a slice of an offset input lands too far on.

An input starts inside its storage, and an op writes a slice of it. The input's offset is counted
twice.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="mutation", modes=["v2", "inductor-dynamic"]),
    known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor-static-v1", torch="<2.13"),
]
MARKS = {
    "stages": ["functionalization", "codegen"],
    "features": ["op_writes_a_view_of_an_offset_input"],
}


def inputs():
    return torch.arange(8.0)[2:]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    add_100(x[1:3])


@case(inputs=lambda: inputs()[1:3], golden=False)
def workaround(part):
    """Take the slice outside the compiled function, and pass it in."""
    add_100(part)

"""A write to a dtype view of a clone reaches the original.

An op writes a dtype view of a clone, and another tensor. Inductor drops the clone, so the input is
overwritten.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100_and_triple

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor-v2", torch=">=2.13")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["op_writes_a_dtype_view_of_a_computed_value"],
}


def inputs():
    return torch.arange(1.0, 5.0), torch.randn(4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, y):
    add_100_and_triple(x.clone().view(torch.int32), y)


@case(
    inputs=lambda: (inputs()[0].view(torch.int32), torch.randn(4)),
    modes="inductor-default",
    golden=False,
)
def workaround(bits, y):
    """Make the clone and its view outside the compiled function."""
    add_100_and_triple(bits, y)

"""An in-place foreach op reads what it has already written.

The other operand is computed from the target. Inductor fuses the two, and writes the target while
it still reads it.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198033"
BUGS = [known_bug(URL, kinds="mutation", modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["foreach_op_reads_a_value_computed_from_its_target"],
}


def inputs():
    return torch.randn(4, 3)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(grid):
    torch._foreach_mul_([grid], [grid.flip(0)])


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(grid):
    """Use the plain in-place op on each tensor."""
    grid.mul_(grid.flip(0))

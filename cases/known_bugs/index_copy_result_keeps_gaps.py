"""The result of an index op on a temporary with gaps keeps the gaps.

Inductor makes the update in place, and returns the strided view where eager makes a dense tensor.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="metadata", modes="inductor")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["index_op_on_a_temporary_with_gaps_is_returned"],
}


def inputs():
    return torch.arange(3.0, 7.0), torch.tensor([1, 0]), torch.ones(2)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, index, rows):
    return (x * 2).as_strided((2,), (2,)).index_copy(0, index, rows)


@case(inputs=inputs, modes="v2-default", golden=False)
def workaround(x, index, rows):
    """Make the operand contiguous first."""
    return (x * 2)[::2].contiguous().index_copy(0, index, rows)

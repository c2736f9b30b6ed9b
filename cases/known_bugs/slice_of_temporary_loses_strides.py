"""A returned slice of a transposed temporary has other strides.

Inductor stores only the slice, densely.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="metadata", modes="inductor")]
MARKS = {
    "stages": ["codegen"],
    "features": ["part_of_a_temporary_that_is_not_contiguous_is_returned"],
}


def inputs():
    return torch.randn(4, 3).t()


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x.clone()[1:]


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Call `contiguous()` on the result."""
    return x.clone()[1:].contiguous()

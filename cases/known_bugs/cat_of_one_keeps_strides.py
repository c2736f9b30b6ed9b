"""`torch.cat` of one tensor keeps its strides.

Eager gives a contiguous result. Inductor makes it a clone, which keeps the layout of its operand.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="metadata", modes="inductor")]
MARKS = {
    "stages": ["decomposition"],
    "features": ["one_tensor_that_is_not_contiguous_is_concatenated"],
}


def inputs():
    return torch.randn(3, 4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return torch.cat([x.t()])


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Call `contiguous()` on the operand."""
    return torch.cat([x.t().contiguous()])

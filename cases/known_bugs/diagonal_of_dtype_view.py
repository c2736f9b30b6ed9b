"""A write to the diagonal of a dtype view converts the values.

The integers are stored as floats of that value, not as their bits.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor", torch=">=2.13")]
MARKS = {"stages": ["codegen"], "features": ["builtin_op_writes_part_of_a_dtype_view"]}


def inputs():
    return torch.arange(3.0, 15.0).view(3, 4).clone()


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x.view(torch.int32).diagonal().add_(1)


@case(inputs=lambda: inputs().view(torch.int32), modes="inductor-default", golden=False)
def workaround(bits):
    """Take the dtype view outside the compiled function, and pass it in."""
    bits.diagonal().add_(1)

"""A write through overlapping windows does not compile.

Functionalization refuses a write to the result of an `unfold` whose step is below its size, and
says so.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/165409"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash")]
MARKS = {"stages": ["functionalization"], "features": ["write_goes_through_overlapping_windows"]}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x.unfold(0, 2, 1).fill_(7)


@case(inputs=inputs, modes="default", golden=False)
def workaround(x):
    """Write to the tensor itself."""
    x.fill_(7)

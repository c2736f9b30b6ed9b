"""The gradient through returned windows that overlap is wrong.

The result is an `unfold` view of a temporary, in which elements repeat. A scatter on such a view
has the same strides, and the same bug.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="gradient", modes="static-default", torch=">=2.13")
]
MARKS = {
    "stages": ["functionalization"],
    "features": ["overlapping_windows_that_require_grad_are_returned"],
}


def inputs():
    return torch.randn(8, requires_grad=True)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return (x * 2).unfold(0, 3, 1)


@case(inputs=inputs, modes="static-v2-default", golden=False)
def workaround(x):
    """Return a copy of the windows."""
    return (x * 2).unfold(0, 3, 1).contiguous()

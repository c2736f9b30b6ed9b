"""v1 copies a view before an op writes it.

The values are right, but the kernel works on a copy of the view, which is then written back.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug, no_copies

URL = "https://github.com/pytorch/pytorch/issues/131192"
BUGS = [known_bug(URL, kinds="expectation", modes="inductor-v1", match="no_copies")]
MARKS = {"stages": [], "features": ["op_writes_a_view_of_an_input"], "code": "no_copies"}


def inputs():
    return torch.randn(3, 4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False, expect=no_copies())
def bug(cache):
    add_100(cache[0])


@case(inputs=inputs, modes="inductor-v2", golden=False, expect=no_copies())
def workaround(cache):
    """Use v2, which is the default."""
    add_100(cache[0])

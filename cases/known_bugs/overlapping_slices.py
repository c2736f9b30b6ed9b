"""v1 loses a write where two written arguments overlap.

One call writes two slices that overlap. v1 gives the op a separate copy of each, and the second is
written back over the first.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100_and_triple

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="mutation", modes="v1")]
MARKS = {"stages": ["functionalization"], "features": ["op_writes_overlapping_arguments"]}


def inputs():
    return torch.arange(4.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    add_100_and_triple(x[:3], x[1:])


@case(inputs=inputs, modes="v2", golden=False)
def workaround(x):
    """Use v2, which is the default."""
    add_100_and_triple(x[:3], x[1:])

"""Column blocks of a temporary are copied from outside their buffer.

An op writes views of a temporary, as a rotary embedding does on a fused projection. Under v1 each
view is copied first, from a buffer that holds less than the copy reads.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100_and_triple

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/192227"
BUGS = [
    known_bug(URL, kinds="output", modes="inductor-v1", torch="<2.16"),
    known_bug(URL, kinds="crash", modes="inductor-v1", torch=">=2.16"),
]
MARKS = {"stages": ["codegen"], "features": ["op_writes_part_of_a_temporary"]}


def inputs():
    return torch.randn(3, 6)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    q, k, v = (x + 1).split(2, dim=1)
    add_100_and_triple(q, k)
    return q + k + v


@case(inputs=inputs, modes="inductor-v1", golden=False)
def workaround(x):
    """Use v2, which is the default, or give the op contiguous copies."""
    q, k, v = (part.contiguous() for part in (x + 1).split(2, dim=1))
    add_100_and_triple(q, k)
    return q + k + v

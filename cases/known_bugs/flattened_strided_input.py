"""With symbolic sizes, v1 crashes on a flattened input with gaps.

An op writes a flat view of a strided input and reads a slice of another. An assertion fails as
Inductor decomposes the call.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor-dynamic-v1")]
MARKS = {
    "stages": ["decompose_auto_functionalized", "decomposition"],
    "features": ["op_writes_a_reshaped_input_with_gaps"],
}


@op("(Tensor(a!) x, Tensor y) -> ()")
def add_sum(x, y):
    x.add_(y.sum())


def inputs():
    return torch.arange(16.0)[::2].view(4, 2), torch.randn(4, 2)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, y):
    add_sum(x.view(-1), y[:, 1:])


@case(inputs=inputs, modes="inductor-v2-default", golden=False)
def workaround(x, y):
    """Use v2, which is the default."""
    add_sum(x.view(-1), y[:, 1:])

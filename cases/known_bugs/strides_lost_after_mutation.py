"""A written input loses its strides.

An input with gaps is written and then read with explicit strides. Functionalization makes the new
value dense, so the strides pick other elements.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/133512"
BUGS = [known_bug(URL, kinds="output")]
MARKS = {
    "stages": ["functionalization"],
    "features": ["as_strided_reads_a_written_input_with_gaps"],
}


def inputs():
    return torch.arange(1.0, 16.0)[::3]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(every_third):
    every_third.mul_(10)
    return torch.as_strided_copy(every_third, (2,), (3,))


@case(inputs=inputs, golden=False)
def workaround(every_third):
    """Index the tensor, and give no strides."""
    every_third.mul_(10)
    return every_third[:2].clone()

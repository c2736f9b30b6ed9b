"""as_strided reads past a strided slice of a temporary.

as_strided reaches into the gaps of a slice, but Inductor stores only the slice.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197431"
BUGS = [
    known_bug(URL, kinds="output", modes="inductor", torch="<2.16"),
    known_bug(URL, kinds="crash", modes="inductor", torch=">=2.16"),
]
MARKS = {"stages": ["codegen"], "features": ["as_strided_reads_a_temporary_with_gaps"]}


def inputs():
    return torch.tensor([[3.0, 5.0]])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    tiled = x.repeat(2, 2)
    return tiled[:, ::2].as_strided((2, 4), (4, 1)) + 1


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(x):
    """Call as_strided on the whole temporary, not on a slice of it."""
    return x.repeat(2, 2).as_strided((2, 4), (4, 1)) + 1

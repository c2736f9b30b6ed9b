"""NaN becomes -128 in int8, where eager gives 0.

C++ leaves that cast undefined. A quantiser meets it in a row of zeros, whose scale is zero.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/issues/156788"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="output", modes="inductor")]
MARKS = {"stages": ["codegen"], "ops": ["_to_copy"], "values": "nonfinite", "traced": "int8"}


def inputs():
    return torch.zeros(2, 64)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Keep the scale above zero."""
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8)

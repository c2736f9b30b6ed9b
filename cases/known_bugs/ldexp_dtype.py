"""`ldexp` of half precision by float32 stays in half precision.

Eager gives float32.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197091"
BUGS = [known_bug(URL, kinds="metadata", modes="inductor", torch=">=2.11")]
MARKS = {"stages": ["codegen"], "code": "dtype", "traced": "ldexp"}


def inputs():
    return torch.randn(4).half(), torch.randn(4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(mantissa, exponent):
    return torch.ldexp(mantissa, exponent)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(mantissa, exponent):
    """Cast both operands to one dtype."""
    return torch.ldexp(mantissa.float(), exponent)

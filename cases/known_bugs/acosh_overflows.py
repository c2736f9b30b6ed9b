"""`acosh` of a large number is infinite.

The vector code squares its operand, and eager does not.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198134"
BUGS = [known_bug(URL, kinds="output", modes="inductor")]
MARKS = {"stages": ["codegen"], "ops": ["acosh"], "values": "extremes"}


def inputs():
    return torch.full((16,), 1e200, dtype=torch.float64)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x.acosh()


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Write it as a logarithm that squares nothing large."""
    return x.log() + (1 + (1 - x.reciprocal().square()).sqrt()).log()

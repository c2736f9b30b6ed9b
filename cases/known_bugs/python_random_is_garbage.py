"""A tensor times `random.uniform(1, 2)` is garbage.

The number reaches the generated code in another dtype than that code reads.
"""

import random

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198187"
BUGS = [known_bug(URL, kinds="output", modes="inductor", torch="<2.16")]
MARKS = {"stages": ["codegen"], "traced": "random_value"}


def inputs():
    return torch.ones(2)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x * random.uniform(1, 2)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Draw the number with torch, or outside the compiled function."""
    return x * (1 + torch.rand(()))

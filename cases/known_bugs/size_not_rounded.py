"""`round(size, -1)` does nothing to a dynamic size.

With default settings, the first call is right, and a later one at another size is not.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198064"
BUGS = [known_bug(URL, kinds="output", modes="dynamic", torch="<2.16")]
MARKS = {"stages": ["dynamo"], "traced": " round("}


def inputs():
    return torch.ones(27)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x.sum() / round(x.shape[0], -1)


@case(inputs=inputs, modes="inductor-dynamic-v2-default", golden=False)
def workaround(x):
    """Round with integer arithmetic, which sends halves up."""
    return x.sum() / ((x.shape[0] + 5) // 10 * 10)

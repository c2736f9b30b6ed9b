"""Resizing a view after a graph break also resizes its base.

A tensor and a view of the same shape leave the first graph as one object.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/191449"
BUGS = [known_bug(URL, kinds="metadata", modes=["restart", "stock"], torch="<2.16")]
MARKS = {"stages": ["early_patterns"], "features": ["tensor_is_resized"]}


def inputs():
    return torch.arange(4.0)


@case(inputs=inputs, modes=["stock", "restart"], known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    doubled = x * 2
    window = doubled.view(-1)
    window.resize_(2)
    return doubled - 1, window + 1


@case(inputs=inputs, modes="stock", golden=False)
def workaround(x):
    """Slice, in place of resizing."""
    doubled = x * 2
    return doubled - 1, doubled[:2] + 1

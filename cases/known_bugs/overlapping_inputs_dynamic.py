"""Overlapping inputs that are written crash, or lose a write.

Two inputs are overlapping windows of one buffer. torch merges them into one base, which fails under
inference mode and with symbolic sizes.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/139111"
BUGS = [
    known_bug(URL, kinds="crash", modes="dynamic-inference"),
    known_bug(URL, kinds="crash", modes="inductor-static-inference", torch="<2.16"),
    known_bug(
        URL, kinds=["output", "mutation"], modes="inductor-dynamic-v1-default", torch=">=2.11"
    ),
]
MARKS = {"stages": ["functionalization", "codegen"], "features": ["written_inputs_overlap"]}


def inputs():
    line = torch.arange(9.0)
    return line[:5], line[2:7]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(left, right):
    add_100(left)
    add_100(right)
    return left * 2


@case(inputs=lambda: torch.arange(9.0), modes="v2", golden=False)
def workaround(line):
    """Pass the buffer once, take the windows inside the function, and use v2."""
    add_100(line[:5])
    add_100(line[2:7])
    return line[:5] * 2

"""Overlapping inputs of two dtypes do not compile.

Two inputs are views of one pool with different dtypes, they overlap, and one is written. torch
cannot merge them into one base.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/194747"
BUGS = [known_bug(URL, kinds="crash")]
MARKS = {"stages": ["functionalization"], "features": ["written_inputs_have_two_dtypes"]}


def inputs():
    pool = torch.arange(1, 9, dtype=torch.int32)
    return pool[:4].view(torch.float32), pool[2:]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(as_float, as_int):
    add_100(as_float)
    return as_int + 1


@case(inputs=lambda: torch.arange(1, 9, dtype=torch.int32).view(torch.float32), golden=False)
def workaround(pool):
    """Pass the pool once, in the dtype that is written, and take both views inside the
    function.
    """
    add_100(pool[:4])
    return pool.view(torch.int32)[2:] + 1

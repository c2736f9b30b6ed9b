"""A write through an expanded view is multiplied.

An input is filled through a view that repeats it. Undoing the expand adds up the repeats.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197448"
BUGS = [known_bug(URL, kinds="mutation")]
MARKS = {"stages": ["functionalization"], "features": ["write_goes_through_an_expanded_view"]}


def inputs():
    return torch.arange(3.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(row):
    row.expand(2, 3).fill_(7)


@case(inputs=inputs, golden=False)
def workaround(row):
    """Write to the tensor itself, and expand it afterwards."""
    row.fill_(7)

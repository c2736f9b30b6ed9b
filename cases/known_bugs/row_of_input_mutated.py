"""With symbolic sizes, v1 copies a written row from the wrong place.

An op writes a view that starts inside an input. The report is about the copy of that view; with
symbolic sizes the copy also loses its offset.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/131192"
BUGS = [known_bug(URL, kinds="mutation", modes="inductor-dynamic-v1")]
MARKS = {"stages": ["codegen"], "features": ["op_writes_a_later_part_of_an_input"]}


def inputs():
    return torch.randn(3, 3)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(cache):
    add_100(cache[1])


@case(inputs=lambda: inputs()[1], modes="inductor-dynamic", golden=False)
def workaround(row):
    """Take the row outside the compiled function, and pass it in."""
    add_100(row)

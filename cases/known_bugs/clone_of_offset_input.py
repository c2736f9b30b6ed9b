"""A clone of an offset input is copied from the wrong place.

An input starts inside its storage, and its clone goes to an op that writes it. Inductor drops the
clone, and the copy that it makes instead ignores the offset.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/183334"
BUGS = [known_bug(URL, kinds="output", modes="inductor", torch=">=2.13")]
MARKS = {
    "stages": ["decompose_auto_functionalized", "remove_noop_ops"],
    "features": ["op_writes_a_clone_of_an_offset_input"],
}


def inputs():
    return torch.arange(16.0)[4:10]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(window):
    total = window.clone()
    add_100(total)
    return total


@case(inputs=lambda: inputs().clone(), modes="inductor", golden=False)
def workaround(total):
    """Make the clone outside the compiled function, and pass it in."""
    add_100(total)
    return total

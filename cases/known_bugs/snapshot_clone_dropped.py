"""An op is handed the tensor it writes in place of a clone of it.

A clone of an input is read by the op that writes that input. Inductor drops the clone, so the op
reads what it has already overwritten.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = "https://github.com/pytorch/pytorch/issues/198031"
BUGS = [known_bug(URL, kinds="mutation", modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["op_reads_a_clone_of_what_it_writes"],
}


@op("(Tensor old, Tensor(a!) new) -> ()")
def rotate(old, new):
    for index in range(len(new)):
        new[index] = old[index - 1]


@op("(Tensor(a!) x) -> ()")
def rotate_in_place(x):
    rotate(x.clone(), x)


def inputs():
    return torch.arange(1.0, 7.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    rotate(x.clone(), x)


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(x):
    """Make the clone inside the op."""
    rotate_in_place(x)

"""An op does not see its own writes through another argument.

An argument that is read overlaps one that is written. Compiled, the op may get a copy of the
written one, so it reads the old values.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="mutation", modes=["aot_eager", "v1"])]
MARKS = {
    "stages": ["functionalization"],
    "features": ["op_reads_what_it_writes_through_another_argument"],
}


@op("(Tensor(a!) out, Tensor x) -> ()")
def running_sum(out, x):
    for index in range(len(out)):
        out[index] += x[index]


@op("(Tensor(a!) x) -> ()")
def running_sum_in_place(x):
    running_sum(x[1:], x[:3])


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    running_sum(x[1:], x[:3])


@case(inputs=inputs, modes="default", golden=False)
def workaround(x):
    """Pass the tensor once, and take the views inside the op."""
    running_sum_in_place(x)

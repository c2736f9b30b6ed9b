"""A clone of a zero-dimensional input sees a later write by an op.

The generated code makes the clone after the op has run.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="output", modes="inductor")]
MARKS = {"stages": ["codegen"], "features": ["scalar_input_is_read_before_an_op_writes_it"]}


def inputs():
    return torch.tensor(3.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    before = x.clone()
    add_100(x)
    return before


@case(inputs=lambda: inputs()[None].clone(), modes="inductor-default", golden=False)
def workaround(x):
    """Keep the value in a tensor of one element."""
    before = x.clone()
    add_100(x)
    return before

"""An op on a dtype view of a computed value crashes Inductor.

An input is written, and an op then writes a dtype view of it.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor", torch="<2.16")]
MARKS = {"stages": ["codegen"], "features": ["op_writes_a_dtype_view_of_a_computed_value"]}


@op("(Tensor(a!) x) -> ()")
def add_to_bits(x):
    x.view(torch.int32).add_(100)


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x.add_(1)
    add_100(x.view(torch.int32))


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Take the dtype view inside the op."""
    x.add_(1)
    add_to_bits(x)

"""An op that writes a tensor and a dtype view of it loses a write.

The op gets a separate copy of each, and one is written back over the other.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100_and_triple

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="mutation", torch="<2.13"),
    known_bug(__doc__.splitlines()[0], kinds="mutation", modes=["aot_eager", "v1"], torch=">=2.13"),
]
MARKS = {
    "stages": ["functionalization"],
    "features": ["op_writes_overlapping_arguments_of_two_dtypes"],
}


@op("(Tensor(a!) x) -> ()")
def on_both(x):
    add_100_and_triple(x.view(torch.int32), x)


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    add_100_and_triple(x.view(torch.int32), x)


@case(inputs=inputs, modes="default", golden=False)
def workaround(x):
    """Pass the tensor once, and take the view inside the op."""
    on_both(x)

"""The result of index_put is overwritten with its input.

An out-of-place index_put is done in the memory of an input that is written again later.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/issues/198094"
BUGS = [
    known_bug(
        __doc__.splitlines()[0], kinds=["output", "aliasing"], modes="inductor", torch="<2.16"
    )
]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["input_of_an_index_op_is_overwritten_later"],
}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    result = x.index_put((torch.tensor([1, 0], device=x.device),), x[:2])
    x.fill_(7)
    return result


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Make the later write outside the compiled function."""
    return x.index_put((torch.tensor([1, 0], device=x.device),), x[:2])

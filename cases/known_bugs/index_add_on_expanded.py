"""index_add on an expanded temporary is done in place.

The rows of the expanded tensor are one row in memory, so the writes meant for different rows add up
there.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/183986"
BUGS = [known_bug(URL, kinds=["output", "metadata"], modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["expanded_tensor_is_updated_by_index"],
}


def inputs():
    return torch.randn(2, 2), torch.tensor([2, 0])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(rows, index):
    return torch.ones(1, 2, device=rows.device).expand(3, 2).index_add(0, index, rows)


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(rows, index):
    """Use `repeat` in place of `expand`."""
    return torch.ones(1, 2, device=rows.device).repeat(3, 1).index_add(0, index, rows)

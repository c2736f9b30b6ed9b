"""The result of a scatter is overwritten with its input.

An out-of-place scatter of an input is done in the memory of that input, although the input is
written again later.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198094"
BUGS = [known_bug(URL, kinds=["output", "aliasing"], modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["scatter_input_is_overwritten_later"],
}


def inputs():
    return torch.randn(3, 2), torch.tensor([50.0, 60.0])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(table, row):
    result = table.select_scatter(row, 0, 1)
    table.fill_(-1)
    return result


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(table, row):
    """Build the result with `torch.where` or `torch.cat`."""
    result = torch.cat([table[:1], row[None], table[2:]])
    table.fill_(-1)
    return result

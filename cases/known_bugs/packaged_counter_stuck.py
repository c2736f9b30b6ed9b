"""Under AOTInductor, a buffer of one element never changes.

The buffer is folded into the code as a constant, though the module writes it.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/185077"
BUGS = [known_bug(URL, kinds=["output", "mutation"], modes="aoti", torch="<2.16")]
MARKS = {"stages": ["aoti"], "features": ["input_of_one_element_is_written"]}


def inputs():
    return torch.ones(2)


@case(inputs=inputs, modes="aoti", known_bug=on_the_cpu(*BUGS), golden=False)
class bug(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.full((1,), 5.0))

    def forward(self, x):
        return x * self.steps.add_(1)


@case(inputs=lambda: (torch.ones(2), torch.full((1,), 5.0)), modes="aoti-static", golden=False)
def workaround(x, steps):
    """Pass the counter as an argument."""
    return x * steps.add_(1)

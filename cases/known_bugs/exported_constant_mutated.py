"""An exported module that writes a plain tensor attribute cannot be decomposed.

torch.export takes the module, and run_decompositions then raises. Upstream calls this expected.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197096"
BUGS = [known_bug(URL, kinds="crash", modes=["aoti", "export"])]
MARKS = {"stages": ["run_decompositions"], "features": ["constant_is_written"]}


# On torch 2.8, AOTInductor folds a buffer of a few elements into the code, which is another bug.
def inputs():
    return torch.randn(16)


@case(inputs=inputs, modes=["export", "aoti"], known_bug=on_the_cpu(*BUGS), golden=False)
class bug(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(16)

    def forward(self, x):
        add_100(self.total)
        return x + self.total


@case(inputs=inputs, modes=["export", "aoti-static"], golden=False)
class workaround(torch.nn.Module):
    """Register the tensor as a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        add_100(self.total)
        return x + self.total

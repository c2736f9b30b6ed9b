"""The gradient of `elu` or `selu` at NaN is a number.

Eager's vector code gives NaN, so compiled code hides one.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="gradient", modes="inductor-default")]
MARKS = {"stages": ["decomposition"], "ops": ["elu", "celu"], "values": "nonfinite"}


def inputs():
    return torch.full((32,), float("nan"), requires_grad=True)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return torch.selu(x)


@case(
    inputs=lambda: torch.randn(32, requires_grad=True),
    modes="inductor-static-v2-default",
    golden=False,
)
def workaround(x):
    """Look for NaN in the loss, and not only in the gradients."""
    return torch.selu(x)

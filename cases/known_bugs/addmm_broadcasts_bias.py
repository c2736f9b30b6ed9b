"""`addmm` accepts a bias that is larger than the product.

Eager raises. For small matrices, Inductor writes the op as a sum, which broadcasts.
"""

import torch
from measured import on_the_cpu, skipped_from

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/195579"
BUGS = [known_bug(URL, kinds="output", modes="inductor", torch="<2.16")]
MARKS = {"stages": ["decomposition"], "ops": ["addmm"], "code": "not_refused"}


def inputs():
    return torch.ones(5, 1), torch.ones(1, 1), torch.ones(1, 1)


@skipped_from("2.16", "Both sides raise.")
@case(inputs=inputs, modes="inductor", known_bug=on_the_cpu(*BUGS), golden=False)
def bug(bias, left, right):
    return torch.addmm(bias, left, right)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(bias, left, right):
    """The shapes are wrong. If you mean to broadcast, say so with `+`."""
    return bias + left @ right

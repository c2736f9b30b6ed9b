"""`minimum` and `maximum` of the two zeros have the other sign.

By itself that is only a note. It fails once something depends on the sign.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/194472"
BUGS = [known_bug(URL, kinds="output", modes="inductor")]
MARKS = {"stages": ["codegen"], "ops": ["minimum", "maximum"], "values": "zeros"}


def inputs():
    return torch.tensor([-0.0]), torch.tensor([0.0])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(left, right):
    return 1 / torch.minimum(left, right)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(left, right):
    """Choose with `where`."""
    return 1 / torch.where(right < left, right, left)

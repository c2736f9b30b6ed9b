"""A float argument keeps an earlier call's value.

The float is used both in arithmetic and as an operator's constant. torch compiles again for each
value, and its cache returns the code for an earlier one.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197889"
BUGS = [known_bug(URL, kinds="output", modes=["stock", "restart"])]
MARKS = {"stages": ["cache"], "features": ["float_argument_changes"]}


def inputs():
    for gain in (0.5, 1.5, 4.0, 9.0):
        yield torch.randn(2, 3), gain


@case(inputs=inputs, modes=["stock", "restart"], known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, gain):
    return torch.layer_norm(x * gain, [3], eps=gain * 2)


@case(inputs=inputs, modes="stock", dynamo_config={"specialize_float": True}, golden=False)
def workaround(x, gain):
    """Set `torch._dynamo.config.specialize_float = True`, so that each value is in the key."""
    return torch.layer_norm(x * gain, [3], eps=gain * 2)

"""A saved copy of an input sees a later write.

One input is copied into another and then changed. Inductor makes the two writes in the other order.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198131"
BUGS = [known_bug(URL, kinds="mutation", modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["remove_noop_ops"],
    "features": ["input_is_copied_into_another_and_then_written"],
}


def inputs():
    return torch.zeros(2, 3), torch.randn(2, 3)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(backup, live):
    backup[0:, :] = live[0:, :]
    live.mul_(10)


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(backup, live):
    """Copy with `copy_` on the whole tensors, not through slices that cover them."""
    backup.copy_(live)
    live.mul_(10)

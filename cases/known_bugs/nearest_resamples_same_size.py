"""Nearest interpolation resamples a dimension whose size stays the same.

The factor is above 1, and too small to add an element. Eager then copies that dimension.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198201"
BUGS = [known_bug(URL, kinds="output")]
MARKS = {
    "stages": ["decomposition"],
    "ops": ["upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"],
}


def inputs():
    return torch.arange(4.0).view(1, 1, 4, 1)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(image):
    return torch.nn.functional.interpolate(image, scale_factor=(1.2, 2.0), mode="nearest")


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(image):
    """Give the size in place of a factor."""
    return torch.nn.functional.interpolate(image, size=(4, 2), mode="nearest")

"""Floor division of floats is one too high.

Inductor rounds the quotient and then takes its floor. Eager goes by the remainder.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197895"
BUGS = [known_bug(URL, kinds="output", modes="inductor")]
MARKS = {
    "stages": ["codegen"],
    "ops": ["floor_divide"],
    "dtypes": ["float16", "bfloat16", "float32", "float64"],
}


def inputs():
    return torch.tensor([0.5, 1.0, 2.0, 3.0]), torch.full((4,), 0.1)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(times, width):
    return times // width


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(times, width):
    """Take the remainder off first."""
    return ((times - times.fmod(width)) / width).round() - (times.fmod(width) * width < 0).int()

"""Max pooling picks another NaN of a window than eager does.

Eager takes the last one, so the indices differ, and the gradient goes to another element.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="output", modes="inductor")]
MARKS = {
    "stages": ["codegen"],
    "ops": ["max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices"],
    "values": "nonfinite",
}


def inputs():
    return torch.tensor([[[float("nan"), 1.0, float("nan"), 2.0]]])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return torch.nn.functional.max_pool1d(x, 4, return_indices=True)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Replace NaN before pooling."""
    return torch.nn.functional.max_pool1d(x.nan_to_num(), 4, return_indices=True)

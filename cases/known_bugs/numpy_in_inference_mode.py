"""Under inference mode, a NumPy argument makes the compile raise.

The guard on the array fails for the very call that it was made from.
"""

import numpy
import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash", modes="inference")]
MARKS = {"stages": ["dynamo"], "about": "^AssertionError$", "traced": "numpy"}


def inputs():
    return numpy.arange(3.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(values):
    return numpy.abs(values)


@case(inputs=lambda: torch.from_numpy(inputs()), modes="inductor-static-v2-inference", golden=False)
def workaround(values):
    """Pass a tensor, or use `torch.no_grad`."""
    return values.abs()

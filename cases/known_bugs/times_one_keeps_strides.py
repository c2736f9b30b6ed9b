"""`x * 1` of a slice keeps the gaps of the slice.

Inductor folds the product away, where eager gives a dense result.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="metadata", modes="inductor", torch=">=2.16")]
MARKS = {
    "stages": ["constant_fold_uniform_value"],
    "features": ["slice_with_gaps_times_one_is_returned"],
}


def inputs():
    return torch.randn(3, 4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return (x * 2)[:, 1:] * 1


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Copy with `contiguous()`."""
    return (x * 2)[:, 1:].contiguous()

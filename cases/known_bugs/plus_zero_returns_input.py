"""`x + 0` is returned as the input itself.

Inductor folds the addition away, and returns a tensor that the caller may go on to write.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197893"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="aliasing", modes="inductor", torch=">=2.16")]
MARKS = {"stages": ["constant_fold_uniform_value"], "features": ["input_plus_zero_is_returned"]}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x + 0


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Copy with `clone()`."""
    return x.clone()

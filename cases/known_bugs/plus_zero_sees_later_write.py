"""`x + 0` sees a later write to `x`.

Inductor folds the addition away, so what was a copy of part of an input is now a view of it.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [
    known_bug(
        __doc__.splitlines()[0], kinds=["aliasing", "output"], modes="inductor", torch=">=2.16"
    )
]
MARKS = {
    "stages": ["constant_fold_uniform_value"],
    "features": ["input_plus_zero_is_kept_while_the_input_is_written"],
}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    before = x[1:] + 0
    x.add_(1)
    return before


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Copy with `clone()`."""
    before = x[1:].clone()
    x.add_(1)
    return before

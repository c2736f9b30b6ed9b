"""Two clones of one value are returned as one tensor.

Inductor drops both clones, so a later write to one result changes the other.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="aliasing", modes="inductor", torch="<2.16")]
MARKS = {"stages": ["remove_noop_ops"], "features": ["two_results_are_copies_of_one_value"]}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x.add_(1)
    return x.clone(), x.clone()


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Return one, and clone it outside the compiled function."""
    x.add_(1)
    return x.clone()

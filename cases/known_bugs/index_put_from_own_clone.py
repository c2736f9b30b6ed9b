"""A write by index from a clone of its target reads what it has already written.

Inductor drops the clone, and then does the write in place.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/pull/185450"
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor", torch="<2.11"),
    known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor", torch=">=2.13,<2.16"),
]
MARKS = {
    "stages": ["reinplace_inplaceable_ops"],
    "features": ["tensor_is_updated_by_index_from_a_copy_of_it"],
}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x[torch.tensor([1, 0], device=x.device)] = x.clone()[:2]


@case(inputs=lambda: (inputs(), inputs()), modes="inductor-default", golden=False)
def workaround(x, old):
    """Make the clone outside the compiled function, and pass it in."""
    x[torch.tensor([1, 0], device=x.device)] = old[:2]

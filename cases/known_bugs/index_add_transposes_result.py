"""index_add_ through a transposed view changes the strides of its base.

Functionalization builds the base anew from the updated view, in the layout of that view.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/issues/111133"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="metadata")]
MARKS = {
    "stages": ["functionalization"],
    "features": ["result_is_updated_by_index_through_a_transposed_view"],
}


def inputs():
    return torch.randn(3, 4), torch.randn(2, 3)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, rows):
    y = x.clone()
    y.t().index_add_(0, torch.tensor([1, 0], device=y.device), rows)
    return y


@case(inputs=inputs, modes="default", golden=False)
def workaround(x, rows):
    """Index the other dimension of the base."""
    y = x.clone()
    y.index_add_(1, torch.tensor([1, 0], device=y.device), rows.t())
    return y

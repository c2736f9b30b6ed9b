"""A write through as_strided of another view does not compile.

Functionalization refuses a chain of views that has as_strided in it, and says so.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/122502"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash")]
MARKS = {"stages": ["functionalization"], "features": ["write_goes_through_as_strided_of_a_view"]}


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x[1:].as_strided((2,), (2,)).add_(1)


@case(inputs=inputs, modes="default", golden=False)
def workaround(x):
    """Take the view by indexing."""
    x[1::2].add_(1)

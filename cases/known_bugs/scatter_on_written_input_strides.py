"""A scatter on a written input with gaps has other strides.

In eager the result keeps the input's strides. Functionalization has made the written value dense.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
NEAREST = "https://github.com/pytorch/pytorch/issues/133512"
BUGS = [known_bug(__doc__.splitlines()[0], kinds="metadata")]
MARKS = {"stages": ["functionalization"], "features": ["scatter_reads_a_written_input_with_gaps"]}


def inputs():
    return torch.arange(3.0, 11.0)[::2]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    x.add_(1)
    return x.slice_scatter(x[1:], start=1)


@case(inputs=inputs, modes="v2-default", golden=False)
def workaround(x):
    """Make the operand contiguous first."""
    x.add_(1)
    return x.contiguous().slice_scatter(x[1:], start=1)

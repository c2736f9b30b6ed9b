"""A write to the result of an idle dropout is lost.

In eval mode dropout returns its input, so a write to the result reaches the input. Tracing makes
the result a copy.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/195422"
BUGS = [known_bug(URL, kinds="mutation", torch="<2.16")]
MARKS = {"stages": ["functionalization"], "features": ["input_is_written"], "traced": "dropout"}


def inputs():
    return torch.arange(4.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    add_100(torch.nn.functional.dropout(x, p=0.1, training=False))


@case(inputs=inputs, golden=False)
def workaround(x):
    """Call dropout only when training."""
    add_100(x)

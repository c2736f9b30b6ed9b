"""With an activation memory budget, the backward pass draws a new dropout mask.

With `functorch_config={"activation_memory_budget": 0.0}`, the partitioner recomputes the dropout
and does not restore the generator.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/190758"
BUGS = [known_bug(URL, kinds="gradient", modes="default")]
MARKS = {"stages": ["functionalization"], "features": ["draws_under_a_memory_budget"]}
OPTIONS = {"functorch_config": {"activation_memory_budget": 0.0}, "golden": False}


def inputs():
    return torch.ones(64, requires_grad=True)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), **OPTIONS)
def bug(x):
    return torch.nn.functional.dropout(x * x, 0.5)


@case(inputs=lambda: (inputs(), torch.rand(64) < 0.5), modes="v2-default", **OPTIONS)
def workaround(x, mask):
    """Draw the mask outside the compiled function, and pass it in."""
    return x * x * mask * 2

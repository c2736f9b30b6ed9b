"""The result for a dual tensor has no tangent.

Nothing is raised, and forward-mode differentiation then treats the result as a constant.
"""

import torch
from measured import on_the_cpu, skipped_from
from torch.autograd import forward_ad

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/187284"
BUGS = [known_bug(URL, kinds="output", modes="inductor-default", torch="<2.16")]
MARKS = {"stages": ["codegen"], "about": "its tangent"}


def inputs():
    with forward_ad.dual_level():
        yield forward_ad.make_dual(torch.randn(3), torch.ones(3))


@skipped_from("2.16", "Dynamo breaks the graph here.")
@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x.sin() * x


@case(inputs=lambda: torch.randn(3), modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Call `torch.func.jvp` inside the compiled function."""
    return torch.func.jvp(lambda x: x.sin() * x, (x,), (torch.ones_like(x),))

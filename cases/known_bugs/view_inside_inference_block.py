"""Views inside an inference_mode block do not compile.

The compiled function enters inference mode itself and takes views there. Functionalization asks for
a version counter that such tensors lack.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/181106"
BUGS = [known_bug(URL, kinds="crash")]
MARKS = {"stages": ["functionalization"], "traced": "inference_mode"}


def inputs():
    return torch.arange(6.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    with torch.inference_mode():
        doubled = x.view(2, 3) * 2
        add_100(doubled[0])
        return doubled.t().sum(0)


@case(inputs=inputs, golden=False)
def workaround(x):
    """Use `torch.no_grad()` inside the function, or enter inference mode around its call."""
    with torch.no_grad():
        doubled = x.view(2, 3) * 2
        add_100(doubled[0])
        return doubled.t().sum(0)

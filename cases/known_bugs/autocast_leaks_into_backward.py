"""The backward pass of a region that opts out of autocast runs in half precision.

The caller has `autocast=torch.bfloat16` around the forward call alone. torch traces the backward
pass as if it were under the caller's autocast too.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/179804"
BUGS = [known_bug(URL, kinds="gradient", modes="default")]
MARKS = {"stages": ["functionalization"], "traced": "_enter_autocast"}
OPTIONS = {"autocast": torch.bfloat16, "golden": False}


def inputs():
    return torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), **OPTIONS)
def bug(x, weight):
    with torch.autocast(x.device.type, enabled=False):
        return x @ weight


@case(inputs=inputs, modes="v2-default", graph_breaks="any", **OPTIONS)
def workaround(x, weight):
    """Keep the region out of the graph. From torch 2.9 on, there is also the setting
    `torch._functorch.config.backward_pass_autocast = "off"`.
    """
    return torch.compiler.disable(bug)(x * 1, weight)

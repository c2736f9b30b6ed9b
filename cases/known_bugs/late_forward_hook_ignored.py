"""A forward hook that is added after the first call never runs.

Dynamo puts no guard on a module's empty hooks, so the first graph is reused.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/117758"
BUGS = [known_bug(URL, kinds="output")]
MARKS = {"stages": ["dynamo"], "about": "_forward_(pre_)?hooks"}


def inputs():
    net = torch.nn.Sequential(torch.nn.Linear(3, 2)).requires_grad_(False)
    yield net, torch.ones(3)
    net[0].register_forward_hook(lambda module, args, result: result * 0)
    yield net, torch.ones(3)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(net, x):
    return net(x)


@case(
    inputs=inputs,
    modes="inductor-static-v2-default",
    dynamo_config={"skip_nnmodule_hook_guards": False},
    golden=False,
)
def workaround(net, x):
    """Set `torch._dynamo.config.skip_nnmodule_hook_guards = False`."""
    return net(x)

"""The `jvp` of an `autograd.Function` is ignored.

Dynamo traces `forward` in its place, so a straight-through estimator gets a tangent of zero.
"""

import torch
from measured import on_the_cpu, skipped_from

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/192985"
BUGS = [known_bug(URL, kinds="output", modes="default", torch="<2.16")]
MARKS = {"stages": ["dynamo"], "traced": "_jvp_increment_nesting"}


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def jvp(ctx, tangent):
        return tangent.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def inputs():
    return torch.randn(3), torch.randn(3)


@skipped_from("2.16", "Dynamo breaks the graph here.")
@case(inputs=inputs, modes="default", known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, direction):
    return torch.func.jvp(StraightThrough.apply, (x,), (direction,))[1]


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x, direction):
    """Write the rule with `detach`, or keep the transform out of the compiled function."""
    return torch.func.jvp(lambda x: x + (x.round() - x).detach(), (x,), (direction,))[1]

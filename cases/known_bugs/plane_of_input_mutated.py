"""With symbolic sizes, a write to one plane of a tensor lands in the first.

An op writes a view whose offset is computed from symbolic sizes, such as `x[-1]` or the values in a
KV cache of two planes. Inductor takes that offset for zero, under v2 too. The report describes the
same loss for AOTInductor.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198068"
BUGS = [known_bug(URL, kinds="mutation", modes="inductor-dynamic")]
MARKS = {"stages": ["codegen"], "features": ["op_writes_at_an_offset_computed_from_sizes"]}


def inputs():
    return torch.randn(2, 3, 4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(cache):
    add_100(cache[1])


@case(inputs=inputs, modes="inductor-dynamic", golden=False)
def workaround(cache):
    """Mark the tensor static with `torch._dynamo.mark_static`, at least after its first
    dimension.
    """
    torch._dynamo.mark_static(cache, 1)
    torch._dynamo.mark_static(cache, 2)
    add_100(cache[1])

"""A graph made for separate arguments is reused when they overlap.

No guard says that the arguments were apart, so the one that is read does not see the write.
Where Inductor gets this program right, it happens to make the write before the read.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/139789"
BUGS = [
    known_bug(URL, kinds="output", modes="aot_eager"),
    known_bug(URL, kinds="output", modes="inductor", torch="<2.11"),
]
MARKS = {
    "stages": ["functionalization"],
    "features": ["written_inputs_overlap_only_in_a_later_call"],
}


def inputs():
    yield torch.arange(3.0), torch.arange(3.0)
    pool = torch.arange(4.0)
    yield pool[:3], pool[1:]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(target, other):
    target.add_(10)
    return other * 2


@case(inputs=inputs, modes="static-v2", graph_breaks=1, golden=False)
def workaround(target, other):
    """Break the graph after the write, or compile a separate function for calls that overlap."""
    target.add_(10)
    torch._dynamo.graph_break()
    return other * 2

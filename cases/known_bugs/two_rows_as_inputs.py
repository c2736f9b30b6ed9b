"""A later op reads wrong values from two written inputs in one buffer.

Two rows of one matrix are separate inputs. One op writes both, and another then reads them.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100_and_triple

from harness import case, known_bug, op

URL = "https://github.com/pytorch/pytorch/issues/153389"
BUGS = [
    known_bug(URL, kinds=["output", "mutation"], modes="inductor-static", torch="<2.13"),
    known_bug(URL, kinds=["output", "mutation"], modes="inductor-dynamic", torch=">=2.13"),
]
MARKS = {
    "stages": ["codegen"],
    "features": ["written_inputs_share_a_storage", "op_reads_what_an_earlier_one_wrote"],
}


@op("(Tensor(a!) out, Tensor a, Tensor b) -> ()")
def add_into(out, a, b):
    out.copy_(a + b)


def inputs():
    grid = torch.randn(3, 3)
    return grid[0], grid[1], torch.zeros(3)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(a, b, out):
    add_100_and_triple(a, b)
    add_into(out, a[0], b[0])
    return out


@case(inputs=lambda: [each.clone() for each in inputs()], modes="inductor", golden=False)
def workaround(a, b, out):
    """Allocate the tensors separately."""
    add_100_and_triple(a, b)
    add_into(out, a[0], b[0])
    return out

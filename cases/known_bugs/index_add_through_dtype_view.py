"""index_add_ through a dtype view adds in the wrong dtype.

The kernel adds integers to a buffer that it takes for floats, or its C++ does not build.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="output", modes="inductor-static", torch="<2.11"),
    known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor-dynamic", torch="<2.11"),
    known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor", torch=">=2.11,<2.13"),
    known_bug(__doc__.splitlines()[0], kinds="output", modes="inductor-static", torch=">=2.13"),
    known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor-dynamic", torch=">=2.13"),
]
MARKS = {"stages": ["codegen"], "features": ["dtype_view_is_updated_by_index"]}


@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def halve(x):
    return x / 2


@op("(Tensor(a!) x, Tensor rows) -> ()")
def add_to_bits(x, rows):
    x.view(torch.int32).index_add_(0, torch.tensor([1, 0], device=x.device), rows)


def inputs():
    return torch.randn(3, 4), torch.randint(9, (2, 4), dtype=torch.int32)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, rows):
    bits = halve(x)
    bits.view(torch.int32).index_add_(0, torch.tensor([1, 0], device=x.device), rows)
    return bits


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x, rows):
    """Do the update inside a custom op."""
    bits = halve(x)
    add_to_bits(bits, rows)
    return bits

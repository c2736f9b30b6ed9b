"""v1 copies an offset input from the wrong place.

One call writes an input that starts inside its storage, and a view of another, in one list.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor-static-v1", torch="<2.13"),
    known_bug(
        __doc__.splitlines()[0], kinds="mutation", modes="inductor-dynamic-v1", torch=">=2.13"
    ),
]
MARKS = {"stages": ["codegen"], "features": ["op_writes_an_offset_input_and_a_view"]}


@op("(Tensor(a!)[] xs) -> ()")
def add_to_all(xs):
    for each in xs:
        each.add_(100)


def inputs():
    return torch.arange(6.0)[2:], torch.randn(4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, y):
    add_to_all([x, y[0]])


@case(inputs=inputs, modes="inductor-v2-default", golden=False)
def workaround(x, y):
    """Use v2, which is the default."""
    add_to_all([x, y[0]])

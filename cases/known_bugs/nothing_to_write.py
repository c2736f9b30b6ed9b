"""An op with a result crashes Inductor when it has nothing to write.

All that the op may write is an empty list or None.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor-v2")]
MARKS = {"stages": ["codegen"], "features": ["op_with_a_result_is_given_nothing_to_write"]}


@op("(Tensor x, Tensor(a!)[] copies) -> Tensor", fake=lambda x, copies: torch.empty_like(x))
def doubled(x, copies):
    for each in copies:
        each.copy_(x)
    return x * 2


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return doubled(x, [])


@case(inputs=inputs, modes="inductor-default", golden=False)
def workaround(x):
    """Pass it a spare tensor to write."""
    return doubled(x, [torch.empty_like(x)])

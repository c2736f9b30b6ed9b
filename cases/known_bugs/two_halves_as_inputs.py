"""The second of two written inputs in one buffer is copied from the wrong place.

Two halves of one buffer are separate inputs, and one op writes both. Inductor copies the second and
gets its offset wrong.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100_and_triple

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/139628"
BUGS = [
    known_bug(URL, kinds="mutation", modes="inductor-static", torch="<2.13"),
    known_bug(URL, kinds="mutation", modes="inductor-dynamic", torch=">=2.13"),
]
MARKS = {"stages": ["codegen"], "features": ["written_inputs_share_a_storage"]}


def inputs():
    cache = torch.arange(1.0, 9.0)
    return cache[:4], cache[4:]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(keys, values):
    add_100_and_triple(keys, values)


@case(inputs=lambda: [half.clone() for half in inputs()], modes="inductor", golden=False)
def workaround(keys, values):
    """Allocate the tensors separately."""
    add_100_and_triple(keys, values)

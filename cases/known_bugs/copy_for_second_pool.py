"""The second of two written inputs in one buffer is copied whole.

Two planes of one allocation are separate inputs, and one op writes both. Only the first is written
where it lies. In some modes the copy is also wrong: see two_halves_as_inputs.
"""

import torch
import two_halves_as_inputs
from measured import on_the_cpu
from simple_ops import add_100_and_triple

from harness import case, known_bug, no_copies

URL = "https://github.com/vllm-project/vllm-omni/pull/6463"
BUGS = [known_bug(URL, kinds="expectation", modes="inductor", match="no_copies")]
MARKS = {"stages": [], "features": ["written_inputs_share_a_storage"], "code": "no_copies"}


def inputs():
    pool = torch.randn(2, 5)
    return pool[0], pool[1]


@case(
    inputs=inputs,
    known_bug=on_the_cpu(*BUGS, *two_halves_as_inputs.BUGS),
    golden=False,
    expect=no_copies(),
)
def bug(keys, values):
    add_100_and_triple(keys, values)


@case(
    inputs=lambda: [plane.clone() for plane in inputs()],
    modes="inductor",
    golden=False,
    expect=no_copies(),
)
def workaround(keys, values):
    """Allocate the tensors separately."""
    add_100_and_triple(keys, values)

"""A read through a dtype view sees a later write.

A value is computed from a dtype view of an input, and the input is then written. The generated code
computes the value after the write.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198101"
BUGS = [known_bug(URL, kinds="output", modes="inductor", torch="<2.16")]
MARKS = {"stages": ["codegen"], "features": ["dtype_view_of_an_input_is_read_before_a_write"]}


def inputs():
    return torch.randint(1, 100, (2, 4))


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(words):
    halves = words.view(torch.int32) * 3
    halves.add_(1)
    words[:, 1:3] = 0
    return halves.view(torch.int64)


@case(inputs=inputs, modes="inductor", golden=False)
def workaround(words):
    """Return the value in the dtype that it was computed in, and view it outside the function."""
    halves = words.view(torch.int32) * 3
    halves.add_(1)
    words[:, 1:3] = 0
    return halves

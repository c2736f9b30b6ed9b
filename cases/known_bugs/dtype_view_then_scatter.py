"""A scatter after a write through a dtype view returns the wrong tensor.

An op writes through a dtype view of an input, then a scatter of that input is copied back and
returned.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197408"
BUGS = [known_bug(URL, kinds=["output", "mutation", "aliasing"], modes="inductor")]
MARKS = {
    "stages": ["reinplace_inplaceable_ops", "codegen"],
    "features": [
        "op_writes_through_a_dtype_view",
        "result_is_copied_into_an_input_and_returned",
    ],
}


def inputs():
    return torch.randn(2, 2).view(torch.int32).clone(), torch.tensor([7, 9], dtype=torch.int32)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(bits, diagonal):
    add_100(bits.view(torch.float32))
    patched = torch.diagonal_scatter(bits, diagonal)
    bits.copy_(patched)
    return patched


@case(
    inputs=lambda: [each.view(torch.float32) for each in inputs()], modes="inductor", golden=False
)
def workaround(floats, diagonal):
    """Take the dtype views outside the compiled function, and write the elements in place."""
    add_100(floats)
    floats.diagonal().copy_(diagonal)

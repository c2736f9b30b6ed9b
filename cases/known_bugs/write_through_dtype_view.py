"""An op that writes a dtype view is handed the original dtype.

An op writes an integer input through a float view. Inductor gives the kernel the integer tensor.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="mutation", modes="inductor", torch="<2.11")]
MARKS = {
    "stages": ["decompose_auto_functionalized", "codegen", "reinplace_inplaceable_ops"],
    "features": ["op_writes_through_a_dtype_view"],
}


def inputs():
    return torch.randn(4).view(torch.int32).clone()


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(bits):
    add_100(bits.view(torch.float32))


@case(inputs=lambda: inputs().view(torch.float32), modes="inductor", golden=False)
def workaround(floats):
    """Take the view outside the compiled function, and pass it in."""
    add_100(floats)

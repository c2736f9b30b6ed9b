"""`x * 0` is zero even where `x` is NaN or infinite.

The product is folded to a constant. That also reaches ops that keep a NaN by such a product, as
`softshrink` does.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/pull/186281"
BUGS = [known_bug(URL, kinds="output", modes="inductor", torch="<2.16")]
MARKS = {
    "stages": ["constant_fold_uniform_value"],
    "ops": ["mul", "softshrink"],
    "values": "nonfinite",
}


def inputs():
    return torch.tensor([float("nan"), 2.0])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x * 0, torch.nn.functional.softshrink(x)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Multiply by `0.0`, and write `softshrink` with `clamp`."""
    return x * 0.0, x - x.clamp(-0.5, 0.5)

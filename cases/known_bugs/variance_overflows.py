"""A variance or a norm of large numbers is infinite or NaN.

On the CPU, eager sums the squares of float32 in float64, and Inductor does not.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197089"
BUGS = [known_bug(URL, kinds="output", modes="inductor")]
MARKS = {
    "stages": ["decomposition", "codegen"],
    "ops": [
        "std",
        "var",
        "std_mean",
        "var_mean",
        "native_layer_norm",
        "native_group_norm",
        "native_batch_norm",
        "_native_batch_norm_legit",
        "_batch_norm_with_update",
    ],
    "values": "extremes",
}


def inputs():
    return torch.randn(2, 64) * 1e30


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return x.std(-1)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Compute it in float64."""
    return x.double().std(-1).float()

"""A batch norm with one value for each channel cannot be traced.

The correction of the running variance divides by zero. `F.batch_norm` refuses such a batch.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash")]
MARKS = {
    "stages": ["dynamo"],
    "ops": ["native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"],
    "about": "TorchRuntimeError",
}


def inputs():
    return torch.randn(1, 3), torch.zeros(3), torch.ones(3)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, mean, variance):
    return torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)[0]


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x, mean, variance):
    """Use the running statistics for such a batch."""
    return torch.native_batch_norm(x, None, None, mean, variance, False, 0.1, 1e-5)[0]

"""No element equals its row's maximum in half precision.

The maximum is rounded to bfloat16, and the elements that it is compared with stay in float32.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/195214"
BUGS = [known_bug(URL, kinds="output", modes="inductor")]
MARKS = {
    "stages": ["codegen"],
    "ops": ["eq", "ne", "ge", "lt"],
    "dtypes": ["float16", "bfloat16"],
    "traced": "max",
}


def inputs():
    return torch.randn(4, 64, dtype=torch.bfloat16)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(logits):
    scaled = logits / 3.3
    return (scaled == scaled.amax(-1, keepdim=True)).sum(-1)


@case(
    inputs=inputs,
    modes="inductor-static-v2-default",
    inductor_config={"emulate_precision_casts": True},
    golden=False,
)
def workaround(logits):
    """Set `torch._inductor.config.emulate_precision_casts = True`."""
    scaled = logits / 3.3
    return (scaled == scaled.amax(-1, keepdim=True)).sum(-1)

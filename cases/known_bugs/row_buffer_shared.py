"""Fused outer loops share one buffer among rows.

On the CPU, a result that is reduced and also written into a stack gets the values of another row.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/185702"
BUGS = [known_bug(URL, kinds="output", modes="inductor", torch=">=2.13,<2.16")]
MARKS = {"stages": ["codegen"], "ops": ["stack"], "traced": "aten.mean"}


def inputs():
    return torch.randn(4, 8, 32), torch.randn(4, 8), torch.rand(8)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(table, y, shift):
    x, softplus = table[..., 16], torch.nn.functional.softplus
    size = softplus(x) + 1e-3
    score = (size + shift).lgamma() + (x * shift).erf() + size.xlogy(softplus(y) + 1e-3)
    return torch.stack([score, score - score.mean(-1, keepdim=True), size], -1)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(table, y, shift):
    """Return the parts, and stack them outside the compiled function."""
    x, softplus = table[..., 16], torch.nn.functional.softplus
    size = softplus(x) + 1e-3
    score = (size + shift).lgamma() + (x * shift).erf() + size.xlogy(softplus(y) + 1e-3)
    return score, score - score.mean(-1, keepdim=True), size

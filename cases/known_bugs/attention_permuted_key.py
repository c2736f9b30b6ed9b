"""Attention is fused wrongly if the key is permuted and not transposed.

The pattern takes any permutation for a swap of the last two dimensions. It shows where the number
of heads equals the number of tokens.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/195320"
BUGS = [known_bug(URL, kinds="output", modes="inductor", torch=">=2.13,<2.16")]
MARKS = {"stages": ["_sfdp_pattern_*"], "ops": ["permute"], "traced": "_scaled_dot_product"}


def inputs():
    return [torch.randn(2, 4, 4, 16) for _ in range(3)]


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(query, key, value):
    scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * 0.25
    return scores.softmax(-1) @ value.transpose(1, 2)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(query, key, value):
    """Call `scaled_dot_product_attention` yourself."""
    heads = (each.transpose(1, 2) for each in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads, scale=0.25)

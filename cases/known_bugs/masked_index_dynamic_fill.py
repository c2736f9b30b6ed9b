"""`_unsafe_masked_index` does not compile with a dynamic integer as its fill value.

With default settings, that happens once the value has changed between calls.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = ""  # None was found.
BUGS = [known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor-dynamic")]
MARKS = {"stages": ["codegen"], "ops": ["_unsafe_masked_index"], "code": "raised"}


def inputs():
    return torch.arange(4), torch.tensor([True, False]), torch.tensor([1, 2]), 7


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, mask, index, fill):
    return torch.ops.aten._unsafe_masked_index(x, mask, [index], fill)


@case(inputs=inputs, modes="inductor-dynamic-v2-default", golden=False)
def workaround(x, mask, index, fill):
    """Index, and then fill."""
    return x[index].masked_fill(~mask, fill)

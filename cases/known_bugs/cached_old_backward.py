"""After an edit to an op's backward formula, a warm cache still has the old one.

The cache's key has the op's name, and none of its code. Here `SLOPE` stands for the edit: it is 5
in the first process, and 3 in those that it starts.
"""

import os

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = "https://github.com/pytorch/pytorch/issues/144344"
BUGS = [known_bug(URL, kinds="gradient", modes="restart-default")]
MARKS = {"stages": ["cache"], "features": ["op_has_a_backward_formula"]}
PROCESS = str(os.getpid())
SLOPE = 5.0 if os.environ.setdefault("CACHED_OLD_BACKWARD", PROCESS) == PROCESS else 3.0


@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty_like(x))
def triple(x):
    return x * 3


torch.library.register_autograd(triple, lambda ctx, grad: grad * SLOPE)


def inputs():
    return torch.randn(2, requires_grad=True)


@case(inputs=inputs, modes="restart", known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    return triple(x)


@case(
    inputs=inputs,
    modes="restart-default",
    functorch_config={"enable_autograd_cache": False},
    golden=False,
)
def workaround(x):
    """Set `torch._functorch.config.enable_autograd_cache = False`, or put a hash of the op's
    source into `torch.compiler.config.cache_key_tag`.
    """
    return triple(x)

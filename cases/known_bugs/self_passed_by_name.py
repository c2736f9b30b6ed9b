"""An argument named `self` cannot be passed by name.

Fake tensors call a method of the op with the arguments as keywords, and that method has a `self` of
its own.
"""

import torch
from measured import on_the_cpu
from simple_ops import add_100

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="crash"),
    known_bug(__doc__.splitlines()[0], kinds="contract"),
]
MARKS = {
    "stages": ["", "codegen", "dynamo"],
    "features": ["argument_named_self_can_only_be_passed_by_name"],
}


@op("(*, Tensor(a!) self) -> ()")
def shift(*, self):
    self.add_(100)


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    shift(self=x)


@case(inputs=inputs, modes="default", golden=False)
def workaround(x):
    """Rename the argument in the schema, or pass it by position."""
    add_100(x)

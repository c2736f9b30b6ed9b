"""An op with an argument named `from` does not compile.

The name of an argument is a Python keyword. Functionalization passes it by name in generated code.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug, op

URL = ""  # None was found.
BUGS = [
    known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor", torch="<2.11"),
    known_bug(__doc__.splitlines()[0], kinds="crash", torch=">=2.11,<2.16"),
    known_bug(__doc__.splitlines()[0], kinds="crash", modes="inductor", torch=">=2.16"),
]
MARKS = {
    "stages": ["codegen", "decomposition", "dynamo", "functionalization"],
    "features": ["argument_is_named_by_a_python_keyword"],
}


@op("(Tensor(a!) x, float from) -> ()")
def shift(x, start):
    x.add_(start)


@op("(Tensor(a!) x, float start) -> ()")
def renamed(x, start):
    x.add_(start)


def inputs():
    return torch.arange(1.0, 5.0)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    shift(x, 0.5)


@case(inputs=inputs, modes="default", golden=False)
def workaround(x):
    """Rename the argument in the schema."""
    renamed(x, 0.5)

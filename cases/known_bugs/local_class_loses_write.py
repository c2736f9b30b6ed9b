"""A method of a local class does not change the dict that it captures.

The class is defined in a function, and the compiled one makes an instance of it.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/197896"
BUGS = [known_bug(URL, kinds="mutation")]
MARKS = {"stages": ["dynamo"], "code": "values", "about": "^(?!output|result).*\\['\\w+'\\]$"}


def metering():
    counts = {"steps": 0}

    class Meter:
        def tick(self):
            counts["steps"] += 1

    return Meter, counts


Meter, counts = metering()


def inputs():
    return torch.randn(4)


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x):
    Meter().tick()
    return x.tanh()


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x):
    """Pass the dict as an argument, or define the class at the top of its module."""
    counts["steps"] += 1
    return x.tanh()

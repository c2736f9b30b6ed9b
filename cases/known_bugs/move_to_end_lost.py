"""`move_to_end` does not reorder an `OrderedDict` that was passed in.

A cache that evicts by this order then drops the wrong entry.
"""

from collections import OrderedDict

import torch
from measured import on_the_cpu, skipped_from

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198189"
BUGS = [known_bug(URL, kinds="mutation", torch="<2.16")]
MARKS = {"stages": ["dynamo"], "code": "order"}


def inputs():
    return torch.randn(4), OrderedDict(a=2.0, b=3.0, c=4.0)


@skipped_from("2.16", "Dynamo breaks the graph here.")
@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(x, recent):
    recent.move_to_end("a")
    return x * recent["a"]


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(x, recent):
    """Pop the entry and put it back."""
    recent["a"] = recent.pop("a")
    return x * recent["a"]

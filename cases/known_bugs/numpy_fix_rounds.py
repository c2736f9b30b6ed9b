"""`numpy.fix` rounds to the nearest whole number, and not towards zero.

Dynamo traces NumPy with functions of its own. Its `cbrt` is also NaN below zero.
"""

import numpy
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/198052"
BUGS = [known_bug(URL, kinds="output", modes="default")]
MARKS = {"stages": ["dynamo"], "traced": "fix("}


def inputs():
    return numpy.array([0.75, -2.75, 27.0])


@case(inputs=inputs, modes="default", known_bug=on_the_cpu(*BUGS), golden=False)
def bug(values):
    return numpy.fix(values)


@case(inputs=inputs, modes="inductor-static-v2-default", golden=False)
def workaround(values):
    """Use `numpy.trunc`."""
    return numpy.trunc(values)

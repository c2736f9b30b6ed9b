"""Sound ops for the catalogue. Any op with the same schema meets the same bugs."""

from harness import op


@op("(Tensor(a!) x) -> ()")
def add_100(x):
    x.add_(100)


@op("(Tensor(a!) x, Tensor(b!) y) -> ()")
def add_100_and_triple(x, y):
    x.add_(100)
    y.mul_(3)

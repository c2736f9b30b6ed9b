"""A program that knows nothing of the harness. Run it with `harness watch --goldens watched.py`."""

import torch


@torch.library.custom_op("watched::append", mutates_args=["cache"])
def append(cache: torch.Tensor, row: torch.Tensor, position: torch.Tensor) -> None:
    cache[position] = row


@torch.compile
def decode(row, position, cache):
    append(cache, row, position)
    return cache.sum(0, keepdim=True).tanh()


@torch.compile(backend="aot_eager")
def loss(x, weight):
    return (x * weight).sin().sum()


row, cache = torch.ones(1, 4), torch.zeros(3, 4)
for position in range(3):
    row = decode(row, torch.tensor([position]), cache)
loss(cache, torch.ones(4, requires_grad=True)).backward()

"""Calls that depend on those before them: decoding, and an optimizer's steps."""

import torch

from harness import calls, case, compiles, no_copies, op

BLOCKS, BLOCK_SIZE, WIDTH = 4, 4, 8


@op("(Tensor rows, Tensor(a!) pages, Tensor slots) -> ()")
def append_rows(rows, pages, slots):
    pages[slots // BLOCK_SIZE, slots % BLOCK_SIZE] = rows


def decoding():
    """A prompt of five tokens, and then three steps that each feed on the last result."""
    pages, table = torch.zeros(BLOCKS, BLOCK_SIZE, WIDTH), torch.randperm(BLOCKS)
    hidden, start = torch.randn(5, WIDTH), 0
    for _ in range(4):
        positions = torch.arange(start, start := start + len(hidden))
        hidden = (yield hidden, positions, table, pages)[-1:].clone()


@case(inputs=decoding, expect=[calls(append_rows, 1), no_copies()])
def decode_on_paged_cache(hidden, positions, table, pages):
    """Each step attends to all that the earlier ones have written."""
    slots = table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    append_rows(hidden, pages, slots)
    rows = pages[table].flatten(0, 1)
    is_later = torch.arange(len(rows), device=rows.device) > positions[:, None]
    return (hidden @ rows.T).sigmoid().masked_fill(is_later, 0) @ rows


@op("(Tensor(a!) weight, Tensor(b!) momentum, Tensor grad, Tensor rate) -> ()")
def momentum_step(weight, momentum, grad, rate):
    weight.sub_(rate * momentum.mul_(0.9).add_(grad))


def stepping():
    weight, momentum = torch.randn(WIDTH), torch.zeros(WIDTH)
    for step in range(1, 4):
        yield weight, momentum, torch.randn(WIDTH), torch.tensor(0.1 / step)


@case(inputs=stepping, expect=[calls(momentum_step, 1), no_copies(), compiles(1)])
def optimizer_steps(weight, momentum, grad, rate):
    """The state stays where it lies, and a falling rate causes no new compile."""
    momentum_step(weight, momentum, grad / grad.norm().clamp(min=1), rate)

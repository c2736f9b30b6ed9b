"""Calls that depend on those before them: decoding, training, and an engine's warm-up."""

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


def training():
    weight = torch.randn(WIDTH, WIDTH, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
    for _ in range(3):
        loss = yield torch.randn(4, WIDTH), weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@case(inputs=training, modes=["v2-default", "stock-default", "restart-default"], golden=False)
def training_loss(x, weight):
    """The loop makes the backward passes, and each side trains its own weight."""
    return (x @ weight).tanh().square().mean()


def compile_once(function):
    """One graph serves every request, since Dynamo's guards are dropped."""
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def requests():
    pages = torch.zeros(BLOCKS, BLOCK_SIZE, WIDTH)
    for tokens in (8, 2, 5):
        rows, slots = torch.randn(tokens, WIDTH), torch.randperm(BLOCKS * BLOCK_SIZE)[:tokens]
        for each in (rows, slots):
            torch._dynamo.mark_dynamic(each, 0)
        yield rows, slots, pages


@case(inputs=requests, compile=compile_once, expect=[compiles(1), no_copies()])
def engine_without_guards(rows, slots, pages):
    """What the warm-up assumed must hold for every later batch."""
    append_rows(rows * 2, pages, slots)
    return rows.sum(-1)

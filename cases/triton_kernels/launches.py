"""Triton kernels in the three ways that they reach torch.compile."""

import pytest
import torch

from harness import calls, case, known_bug, no_copies, op

triton = pytest.importorskip("triton", reason="These cases need `pip install triton`.")
tl = triton.language
wrap_triton = torch.library.wrap_triton
BLOCK = 16


@triton.jit
def add_kernel(y, x, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    tl.store(y + at, tl.load(y + at, inside) + tl.load(x + at, inside), inside)


def launch_add(kernel, y, x):
    kernel[(triton.cdiv(y.numel(), BLOCK),)](y, x, y.numel(), BLOCK=BLOCK)


@torch.library.custom_op("launches::opaque_add", mutates_args=["y"])
def opaque_add(y: torch.Tensor, x: torch.Tensor) -> None:
    launch_add(add_kernel, y, x)


@torch.library.triton_op("launches::traced_add", mutates_args=["y"])
def traced_add(y: torch.Tensor, x: torch.Tensor) -> None:
    launch_add(wrap_triton(add_kernel), y, x)


def rows(width, dtype=torch.float32):
    return torch.randn(3, width, dtype=dtype), torch.randn(width, dtype=dtype)


@case(
    inputs=rows,
    sizes=[20, 40],
    params={"dtype": [torch.float32, torch.bfloat16]},
    expect=[calls(opaque_add, 1), no_copies(modes="v2")],
)
def opaque_add_on_a_view(y, x):
    """The compiler sees only the op. With no GPU, bfloat16 is skipped."""
    opaque_add(y[0], x)


SYMBOLIC_VIEW = known_bug(
    "Inductor fails an assertion as it decomposes the copy of a view with symbolic sizes",
    kinds="crash",
    modes="inductor-dynamic",
    torch="<2.13",
)


# torch has one way to functionalize a Triton kernel, so v1 gives the same graphs from here on.
@case(inputs=rows, sizes=[20, 40], modes="v2", expect=calls(add_kernel, 1), known_bug=SYMBOLIC_VIEW)
def triton_op_add_on_a_view(y, x):
    traced_add(y[0], x)


@case(inputs=rows, sizes=[20, 40], modes="v2", expect=calls(add_kernel, 1), known_bug=SYMBOLIC_VIEW)
def raw_add_on_a_view(y, x):
    launch_add(add_kernel, y[0], x)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})], key=["size"])
@triton.jit
def square_kernel(out, x, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size)
    tl.store(out + at, values * values, at < size)


@case(
    inputs=lambda size: torch.randn(size),
    sizes=[20, 90],
    modes="v2",
    expect=calls(square_kernel, 1),
)
def autotuned_out_argument(x):
    out, size = torch.empty_like(x), x.numel()
    square_kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](out, x, size)
    return out + 1


@triton.jit
def cache_kernel(key, value, keys, values, slots, HEAD: tl.constexpr):
    token, within = tl.program_id(0), tl.arange(0, HEAD)
    source, target = token * HEAD + within, tl.load(slots + token) * HEAD + within
    tl.store(keys + target, tl.load(key + source))
    tl.store(values + target, tl.load(value + source))


@op("(Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor slots) -> ()")
def write_cache(key, value, keys, values, slots):
    cache_kernel[(len(slots),)](key, value, keys, values, slots, HEAD=8)


def cache_inputs(tokens):
    new, caches = ([torch.randn(length, 8) for _ in range(2)] for length in (tokens, 24))
    return *new, *caches, torch.randperm(24)[:tokens]


@case(inputs=cache_inputs, sizes=[3, 7], expect=[calls(write_cache, 1), no_copies()])
def kv_cache_write(key, value, keys, values, slots):
    write_cache(key, value, keys, values, slots)


@case(
    inputs=rows,
    sizes=[20],
    modes="inductor-static-v2",
    device="cuda",
    cuda_graphs=True,
    golden=False,
)
def under_cuda_graphs(y, x):
    """The op writes a temporary, since torch records no graph that writes an ordinary input."""
    total = y[0] * 2
    opaque_add(total, x)
    return total + 1

"""What serving engines do in every layer."""

import torch

from harness import calls, case, known_bug, no_copies, op

BLOCKS, BLOCK_SIZE, HEADS, HEAD_SIZE = 6, 4, 2, 8
HIDDEN = HEADS * HEAD_SIZE
CACHE = (BLOCKS, BLOCK_SIZE, HEADS, HEAD_SIZE)


@op("(Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor slots) -> ()")
def write_cache(key, value, keys, values, slots):
    block, offset = slots // BLOCK_SIZE, slots % BLOCK_SIZE
    keys[block, offset] = key
    values[block, offset] = value


def new_tokens(tokens):
    key, value = (torch.randn(tokens, HEADS, HEAD_SIZE) for _ in range(2))
    return key, value, torch.randperm(BLOCKS * BLOCK_SIZE)[:tokens]


@case(
    inputs=lambda tokens: (*new_tokens(tokens), torch.randn(CACHE), torch.randn(CACHE)),
    sizes=[3, 7],
    expect=[calls(write_cache, 1), no_copies()],
)
def paged_kv_cache_write(key, value, slots, keys, values):
    """A few slots of each cache are written, and neither is copied."""
    write_cache(key, value, keys, values, slots)


@case(
    inputs=lambda tokens: (*new_tokens(tokens), torch.randn(2, *CACHE)),
    sizes=[3, 7],
    expect=[calls(write_cache, 1), no_copies(modes="static-v2")],
    # It is in generated code, and has been measured on the CPU alone.
    known_bug=[
        known_bug(
            "Inductor loses the symbolic storage offset of cache[1], and uses cache[0] for it",
            kinds="mutation",
            modes=["inductor-dynamic", "aoti-dynamic"],
            device=device,
            strict=device == "cpu",
        )
        for device in ("cpu", "cuda")
    ],
)
def paged_kv_cache_planes(key, value, slots, cache):
    """The same write, with keys and values as two planes of one allocation."""
    write_cache(key, value, cache[0], cache[1], slots)


@op("(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float epsilon) -> ()")
def fused_add_rms_norm(x, residual, weight, epsilon):
    residual.add_(x)
    wide = residual.float()
    x.copy_(wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * weight)


@case(
    inputs=lambda tokens, dtype: [torch.randn(tokens, HIDDEN, dtype=dtype) for _ in range(2)],
    sizes=[3, 7],
    params={"dtype": [torch.float32, torch.bfloat16]},
    expect=[calls(fused_add_rms_norm, 1), no_copies()],
)
class AddAndNorm(torch.nn.Module):
    """The hidden state and the residual are both updated where they lie."""

    def __init__(self, dtype):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(HIDDEN, dtype=dtype), requires_grad=False)

    def forward(self, x, residual):
        fused_add_rms_norm(x, residual, self.weight, 1e-6)
        return x, residual


@op("(Tensor positions, Tensor(a!) query, Tensor(b!) key, Tensor cos_sin) -> ()")
def rotary_embedding(positions, query, key, cos_sin):
    cos, sin = cos_sin[positions].unsqueeze(1).chunk(2, dim=-1)
    for tensor in (query, key):
        heads = tensor.unflatten(-1, (HEADS, HEAD_SIZE))
        low, high = heads.chunk(2, dim=-1)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))


def rotary_inputs(tokens):
    angles = torch.outer(torch.arange(32.0), 0.1 ** torch.arange(HEAD_SIZE // 2))
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
    return torch.randperm(32)[:tokens], torch.randn(tokens, 3 * HIDDEN), cos_sin


@case(
    inputs=rotary_inputs, sizes=[3, 7], expect=[calls(rotary_embedding, 1), no_copies(modes="v2")]
)
def rotary_on_slices(positions, qkv, cos_sin):
    """The q and k columns of a fused projection are rotated, and v is left alone."""
    query, key, value = qkv.split(HIDDEN, dim=-1)
    rotary_embedding(positions, query, key, cos_sin)
    return query, key, value

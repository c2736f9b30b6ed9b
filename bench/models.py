"""Two models: a transformer with no mutating op, and a decoder with custom ops."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        heads = functional.scaled_dot_product_attention(*self.split(self.first_norm(x)))
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Sequential):
    def __init__(self):
        super().__init__(*(Block(64, 4) for _ in range(3)))


class FrozenTransformer(Transformer):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)


def transformer_inputs():
    return (torch.randn(2, 12, 64),)


@torch.library.custom_op("bench::write_cache", mutates_args=["cache"])
def write_cache(cache: Tensor, key: Tensor, value: Tensor, position: Tensor) -> None:
    cache.index_copy_(3, position, torch.stack([key, value]))


@torch.library.custom_op("bench::add_norm", mutates_args=["x", "residual"])
def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    residual.add_(x)
    x.copy_(functional.rms_norm(residual, weight.shape, weight))


class DecoderBlock(Block):
    def forward(self, x, residual, cache, position):
        add_norm(x, residual, self.first_norm.weight)
        query, key, value = self.split(x)
        write_cache(cache, key, value, position)
        seen = torch.arange(cache.shape[3]) <= position[:, None]
        heads = functional.scaled_dot_product_attention(query, cache[0], cache[1], seen)
        x = self.out(heads.transpose(1, 2).flatten(2))
        add_norm(x, residual, self.second_norm.weight)
        return self.down(functional.gelu(self.up(x)))


class Decoder(nn.Module):
    def __init__(self, width=64, layers=3, words=256):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(DecoderBlock(width, 4) for _ in range(layers))
        self.requires_grad_(False)

    def forward(self, tokens, position, caches):
        x = self.embedding(tokens)
        residual = torch.zeros_like(x)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, residual, cache, position)
        return self.head(x + residual)


def decoder_inputs(width=64, layers=3, length=32):
    caches = [torch.zeros(2, 2, 4, length, width // 4) for _ in range(layers)]
    return torch.tensor([[1], [2]]), torch.tensor([0]), caches


MODELS = {
    "frozen": (FrozenTransformer, transformer_inputs),
    "trained": (Transformer, transformer_inputs),
    "decoder": (Decoder, decoder_inputs),
}

"""Decodes 1,000 steps. Prints a digest of the logits, and the memory after 100 steps and all."""

import zlib
from pathlib import Path

import torch
from models import Decoder, decoder_inputs

STEPS, WIDTH, LAYERS = 1000, 512, 6

torch.manual_seed(0)
model = torch.compile(Decoder(WIDTH, LAYERS, words=8000))
tokens, position, caches = decoder_inputs(WIDTH, LAYERS, STEPS)
digest, pages = 0, []
with torch.inference_mode():
    tokens, position = tokens.clone(), position.clone()
    for step in range(1, STEPS + 1):
        logits = model(tokens, position, caches)
        tokens, position = logits.argmax(-1), position + 1
        digest = zlib.crc32(logits.numpy().data, digest)
        if step in (100, STEPS):
            pages.append(Path("/proc/self/statm").read_text().split()[1])
print(digest, *pages)

"""Prints the median seconds of a few calls of one program, and the peak of resident memory.

python checked_calls.py resnet | decoder DTYPE | cache MIB | weights MIB
"""

import resource
import statistics
import sys
import time

import torch


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 100}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    compiled = torch.compile(lambda x: model(x).logits)

    def step():
        logits = compiled(torch.randn(8, 3, 96, 96))
        torch.nn.functional.cross_entropy(logits, torch.randint(100, (8,))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def decoder(dtype):
    from pretrained import MODELS, inputs_of
    from transformers import AutoModelForCausalLM

    name = MODELS["decoder"][1]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    inputs, compiled = inputs_of("decoder", name, None), torch.compile(model.requires_grad_(False))
    return lambda: compiled(**inputs)


def cache(mebibytes):
    pages = torch.zeros(int(mebibytes) * 2048, 256, dtype=torch.bfloat16)

    @torch.library.custom_op("bench::attend", mutates_args=["out"])
    def attend(keys: torch.Tensor, slots: torch.Tensor, out: torch.Tensor) -> None:
        pages[slots] = keys
        out.copy_(pages[slots])

    @torch.compile
    def layer(x, weight, slots):
        keys = torch.nn.functional.silu(x @ weight) * x
        attend(keys, slots, out := torch.empty_like(keys))
        return out

    weight = torch.randn(256, 256).bfloat16() / 16
    return lambda: layer(torch.randn(6, 256).bfloat16(), weight, torch.randperm(64)[:6])


def weights(mebibytes):
    matrices = [torch.randn(4096, 4096).div_(64) for _ in range(int(mebibytes) // 64)]

    @torch.compile
    def model(x):
        for each in matrices:
            x = x + torch.nn.functional.rms_norm(x, [4096]).tanh() @ each
        return x

    return lambda: model(torch.randn(8, 4096))


if __name__ == "__main__":
    torch.manual_seed(0)
    call, seconds = globals()[sys.argv[1]](*sys.argv[2:]), []
    for _ in range(6):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

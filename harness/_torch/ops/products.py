"""torch's matrix products, convolutions and attention, which compiled code calls as eager does."""

from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched

_ATTENTION = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
_NAMES = {
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"),
    *("_scaled_mm", "_int_mm", "_grouped_mm", "_scaled_grouped_mm"),
    *("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"),
    *(f"_scaled_dot_product_{each}{end}" for each in _ATTENTION for end in ("", "_backward")),
}
# Inductor moves an addend into a product, and out of it. By op: the plain op, and the two factors.
_WITH_ADDEND = {"addmm": ("mm", "mat1", "mat2"), "baddbmm": ("bmm", "batch1", "batch2")}
_PER_DIMENSION = ("stride", "padding", "dilation", "output_padding")


@dataclass(frozen=True)
class Addend:
    """An op's result is `alpha * product + beta * tensor`."""

    tensor: torch.Tensor | None = None
    alpha: float = 1
    beta: float = 1


def is_product(call: Dispatched) -> bool:
    return call.facts.name in _NAMES and not call.facts.is_kernel


def in_plain_form(call: Dispatched) -> tuple[str, dict[str, Any], Addend]:
    """Returns a product's name, arguments and addend, the same for each way to spell the call."""
    name, named, addend = call.facts.name, call.named, Addend()
    for _, word in call.facts.mutated:
        del named[word]
    if name in _WITH_ADDEND:
        addend = Addend(named["self"] if named["beta"] else None, named["alpha"], named["beta"])
        name, first, second = _WITH_ADDEND[name]
        rest = {word: each for word, each in named.items() if word == "out_dtype"}
        named = {"self": named[first], "mat2": named[second], **rest}
    if name.startswith("convolution"):
        dims, bias = named["weight"].dim() - 2, named.pop("bias", None)
        named.pop("bias_sizes", None)
        named |= {word: (list(named[word]) * dims)[:dims] for word in _PER_DIMENSION}
        addend = Addend(None if bias is None else bias.view(-1, *[1] * dims))
    return name, named, addend


def is_always_contiguous(name: str) -> bool:
    """Returns whether the result's layout is the same, whatever that of the operands."""
    return name.endswith("mm")

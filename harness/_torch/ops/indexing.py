"""What torch's indexing ops take as an index, and which elements they write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.rounding import plain_name

_WITH_INDICES = ("index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put")
_BY_ROW = ("index_select", "index_copy", "index_add", "index_fill", "index_reduce")
_BY_ELEMENT = ("gather", "scatter", "scatter_add", "scatter_reduce")
_EMBEDDINGS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
_PROBABILITIES = {
    "binary_cross_entropy": ("self", "target"),
    "binary_cross_entropy_backward": ("self", "target"),
    "bernoulli": ("self", "p"),
}
_MASKS = (torch.bool, torch.uint8)


def within_domain(call: Dispatched, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Returns the arguments with each index and probability clamped to what the op accepts.

    On a GPU, one that is out of range is a device assert, which ends the process's context.
    """
    name = "" if call.facts.is_kernel else plain_name(call)
    named = call.by_name(args, kwargs)
    new: dict[str, Any] = {}
    if name in _WITH_INDICES:
        new["indices"], dim = [], 0
        for index in named["indices"]:
            is_mask = index is not None and index.dtype in _MASKS
            size = named["self"].size(dim) if named["self"].dim() else 1
            new["indices"].append(index if index is None or is_mask else _index(index, size, -size))
            dim += index.dim() if is_mask else 1
    elif name in (*_BY_ROW, *_BY_ELEMENT) and named["self"].dim():
        size = named["self"].size(named["dim"])
        new["index"] = _index(named["index"], size, -size if name == "index_fill" else 0)
    elif name in ("take", "put"):
        new["index"] = _index(named["index"], named["self"].numel(), -named["self"].numel())
    elif name in _EMBEDDINGS:
        new["indices"] = _index(named["indices"], len(named["weight"]))
    elif name == "embedding_dense_backward":
        new["indices"] = _index(named["indices"], named["num_weights"])
    elif name in _LOSSES:
        target, classes = named["target"], named["self"].size(int(named["self"].dim() > 1))
        new["target"] = target.where(target == named["ignore_index"], _index(target, classes))
    for word in _PROBABILITIES.get(name, ()):
        is_written = word == "self" and call.facts.name.endswith("_")
        if isinstance(value := named.get(word), Tensor) and not is_written:
            new[word] = value.clamp(0, 1)
    return call.replacing(new, args, kwargs)


def _index(index: Tensor, size: int, lowest: int = 0) -> Tensor:
    return index.clamp(lowest, size - 1) if size else index


def written_offsets(call: Dispatched, target: Tensor) -> Tensor:
    """Returns where in its storage the op may write `target`, in elements."""
    name, named = "" if call.facts.is_kernel else plain_name(call), call.named
    read: Callable[[Tensor], Tensor] = torch.clone
    if target is named.get("self") and target.dim():
        if name in _WITH_INDICES:
            read = lambda each: torch.ops.aten.index(each, named["indices"])  # noqa: E731
        elif name in _BY_ROW:
            at = [*[None] * (named["dim"] % target.dim()), named["index"].view(-1)]
            read = lambda each: torch.ops.aten.index(each, at)  # noqa: E731
        elif name in _BY_ELEMENT:
            read = lambda each: each.gather(named["dim"], named["index"].long())  # noqa: E731
    offsets = torch.tensor(target.storage_offset(), device=target.device)
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        steps = torch.arange(size, device=target.device) * stride
        offsets = offsets + read(steps.view(-1, *[1] * (target.dim() - dim - 1)).expand_as(target))
    return offsets.reshape(-1)

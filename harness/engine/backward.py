"""The backward pass of one call."""

import re
import zlib
from collections.abc import Iterable, Mapping

import torch

from harness.compare.snapshot import GRADIENT

# autograd's own refusals. They mean that the program is not for training, in eager either.
_FORWARD_ONLY = re.compile(
    "modified by an inplace operation|modified inplace|no autograd formula|derivative for .* is not"
    "|backward through the graph a second time"
)


class ForwardOnlyError(Exception):
    """autograd cannot go through this program. The message is its reason."""


class Backward:
    """A call's backward pass. Make it before the call, which may change its arguments' history."""

    def __init__(self, values: Mapping[str, object]) -> None:
        tracked = _tracked(values)
        named = [(path, tensor) for path, tensor in tracked.items() if tensor.is_leaf]
        for path, tensor in tracked.items():
            behind = [] if tensor.is_leaf else _leaves_behind([tensor])
            labels = [f" {index}" * (len(behind) > 1) for index in range(len(behind))]
            named += zip((f"(leaf{label} of {path})" for label in labels), behind, strict=True)
        first = {id(tensor): path for path, tensor in reversed(named)}
        self.leaves = {path: tensor for path, tensor in named if first[id(tensor)] == path}

    @staticmethod
    def roots(outputs: dict[str, object], state: dict[str, object]) -> dict[str, torch.Tensor]:
        """Where the pass starts: the results, and the arguments that the call has written."""
        written = {path: each for path, each in _tracked(state).items() if not each.is_leaf}
        return {
            path: tensor
            for path, tensor in {**written, **_tracked(outputs)}.items()
            if tensor.layout == torch.strided and not tensor.is_nested
        }

    def run(self, roots: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The gradients, by path. Every `.grad` is left as it was."""
        reached = [*self.leaves.values(), *_leaves_behind(roots.values())]
        earlier = [(leaf, leaf.grad) for leaf in reached]
        try:
            for leaf in reached:
                leaf.grad = None
            if roots:
                cotangents = [_cotangent(root, path) for path, root in roots.items()]
                torch.autograd.backward(list(roots.values()), cotangents)
            return {path + GRADIENT: _gradient(leaf) for path, leaf in self.leaves.items()}
        except RuntimeError as error:
            if _FORWARD_ONLY.search(str(error)):
                raise ForwardOnlyError(str(error).partition("\n")[0]) from error
            raise
        finally:
            for leaf, grad in earlier:
                leaf.grad = grad


def cotangent_seed(path: str) -> int:
    return zlib.crc32(path.encode(errors="replace"))


def _cotangent(root: torch.Tensor, path: str) -> torch.Tensor:
    """A seeded cotangent near one. Equal ones would hide a transposed or summed gradient."""
    generator = torch.Generator().manual_seed(cotangent_seed(path))
    dtype = torch.cfloat if root.is_complex() else torch.float32
    noise = torch.rand(root.shape, generator=generator, dtype=dtype, device="cpu")
    return torch.empty_like(root).copy_(noise + 0.5)


def _gradient(leaf: torch.Tensor) -> torch.Tensor:
    """The leaf's gradient, dense and contiguous. No gradient counts as zeros."""
    grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.detach()
    return grad.to_dense().clone(memory_format=torch.contiguous_format)


def _tracked(values: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {
        path: value
        for path, value in values.items()
        if isinstance(value, torch.Tensor) and value.requires_grad
    }


def _leaves_behind(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    pending = [tensor.grad_fn for tensor in tensors]
    seen, leaves = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            pending += [parent for parent, _ in node.next_functions]
    return leaves

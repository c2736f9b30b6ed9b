"""The backward pass of one call."""

import functools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from harness._torch.devices import waiting_for
from harness._torch.ops.interception import without_modes
from harness._torch.tensors import as_tangent, is_replicated, with_parts
from harness.compare.leaves import outermost
from harness.compare.snapshot import GRADIENT
from harness.compare.values import is_inexact
from harness.model.raising import UserCodeError, harness_code, users_code

# autograd's own refusals. They mean that the program is not for training, in eager either.
_FORWARD_ONLY = re.compile(
    "modified by an inplace operation|modified inplace|no autograd formula|derivative for .* is not"
    "|backward through the graph a second time"
)

# Gives a context for just the case's own code: a call, or its backward pass.
Under = Callable[[], AbstractContextManager[object]]


class BackwardError(UserCodeError):
    """The backward pass itself raised, not the harness's work around it."""


def run_backward(
    cotangents: Sequence[tuple[torch.Tensor, torch.Tensor]],
    leaves: Mapping[str, torch.Tensor],
    under: Under = nullcontext,
    retains_graph: bool = False,
    only_these: bool = False,
) -> dict[str, torch.Tensor | None]:
    """Sends each cotangent back from its root, and returns what reaches the leaves, by path.

    Every `.grad` is left as it was. With `only_these`, no other leaf is touched at all.
    """
    roots = [root for root, _ in cotangents]
    reached = [*leaves.values(), *([] if only_these else _leaves_behind(roots))]
    earlier = [(leaf, leaf.grad) for leaf in reached]
    options: dict[str, Any] = {"inputs": list(leaves.values())} if only_these else {}
    try:
        for leaf in reached:
            leaf.grad = None
        if roots:
            device = "cuda" if any(each.is_cuda for each in roots) else "cpu"
            with under(), users_code(BackwardError), waiting_for(device):
                grads = [each for _, each in cotangents]
                torch.autograd.backward(roots, grads, retains_graph, **options)
        return {path: leaf.grad for path, leaf in leaves.items()}
    finally:
        for leaf, grad in earlier:
            leaf.grad = grad


class Backward:
    """A call's backward pass. Make it before the call, which may change its arguments' history."""

    def __init__(self, values: Mapping[str, object], seed: int) -> None:
        self._seed = seed  # Added to those of the cotangents.
        tracked = _tracked(values)
        named = [(path, tensor) for path, tensor in tracked.items() if tensor.is_leaf]
        for path, tensor in tracked.items():
            behind = [] if tensor.is_leaf else _leaves_behind([tensor])
            labels = [f" {index}" if len(behind) > 1 else "" for index in range(len(behind))]
            named += zip((f"(leaf{label} of {path})" for label in labels), behind, strict=True)
        first = {id(tensor): path for path, tensor in reversed(named)}
        self.leaves = {path: tensor for path, tensor in named if first[id(tensor)] == path}
        self._gathered: dict[str, torch.Tensor] = {}
        self._raw: dict[str, torch.Tensor | None] = {}

    @staticmethod
    def roots(outputs: dict[str, object], state: dict[str, object]) -> dict[str, torch.Tensor]:
        """Where the pass starts: the results, and the arguments that the call has written."""
        written = {path: each for path, each in _tracked(state).items() if not each.is_leaf}
        return {**written, **_tracked(outputs)}

    def run(
        self, roots: Mapping[str, torch.Tensor], under: Under, retains_graph: bool
    ) -> dict[str, torch.Tensor]:
        """Returns the gradients for seeded cotangents, by path."""
        starts = {path: _dense(root) for path, root in roots.items()}
        cotangents = [(root, _cotangent(root, path, self._seed)) for path, root in starts.items()]
        found = run_backward(cotangents, self.leaves, under, retains_graph)
        self._raw = {path + GRADIENT: each for path, each in found.items()}
        return {path + GRADIENT: dense_gradient(x, found[path]) for path, x in self.leaves.items()}

    def take_raw(self) -> dict[str, torch.Tensor | None]:
        """Hands over the last gradients as autograd made them."""
        raw, self._raw = self._raw, {}
        return raw

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Adds up what reaches each leaf in a pass that someone else makes."""

        def add(path: str, grad: torch.Tensor | None) -> None:
            if grad is not None:
                with without_modes(), harness_code():
                    earlier, grad = self._gathered.get(path), grad.detach()
                    self._gathered[path] = grad.clone() if earlier is None else earlier + grad

        with ExitStack() as hooks:
            for path, leaf in self.leaves.items():
                if leaf.requires_grad:
                    hooks.enter_context(leaf.register_hook(functools.partial(add, path)))
            yield

    def gathered(self) -> dict[str, torch.Tensor]:
        found = self._gathered
        return {
            path + GRADIENT: dense_gradient(x, found.get(path)) for path, x in self.leaves.items()
        }


def is_forward_only(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_FORWARD_ONLY.search(str(error)))


def _dense(root: torch.Tensor) -> torch.Tensor:
    """A nested or sparse result as one that takes a dense cotangent, through autograd."""
    if root.is_nested:
        return root.values() if root.layout == torch.jagged else root.to_padded_tensor(0)
    return root if root.layout == torch.strided else root.to_dense()


def cotangent_seed(path: str) -> int:
    return zlib.crc32(path.encode(errors="replace"))


def _cotangent(root: torch.Tensor, path: str, seed: int) -> torch.Tensor:
    """A seeded cotangent near one. Equal ones would hide a transposed or summed gradient."""
    own = 0 if is_replicated(root) else seed
    generator = torch.Generator().manual_seed(cotangent_seed(path) + own)

    def draw(part: torch.Tensor) -> torch.Tensor:
        if not is_inexact(part.dtype):  # A subclass's indices, or its quantised data.
            return part
        dtype = torch.cfloat if part.is_complex() else torch.float32
        noise = torch.rand(part.shape, generator=generator, dtype=dtype, device="cpu")
        return torch.empty_like(part).copy_(noise + 0.5)

    return as_tangent(with_parts(root, draw))


def dense_gradient(leaf: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    """The leaf's gradient, dense and contiguous. No gradient counts as zeros."""
    grad = with_parts(leaf, _zeros) if grad is None else grad
    with torch.no_grad():
        if grad.is_nested:
            return _dense(grad).contiguous()
        dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
        return with_parts(grad, lambda part: dense(_dense(part)))


def _zeros(part: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(part) if is_inexact(part.dtype) else part


def _tracked(values: Mapping[str, object]) -> dict[str, torch.Tensor]:
    tensors = {path: each for path, each in values.items() if isinstance(each, torch.Tensor)}
    return {path: tensors[path] for path in outermost(tensors) if tensors[path].requires_grad}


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

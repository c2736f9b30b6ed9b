"""A frozen call, made as a user makes it: through autocast and autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from harness._torch.isolation import generator_states, seed
from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.capture.backward import cotangent_seed
from harness.capture.frozen_call import FrozenCall, Tensors
from harness.compare.agreement import Side
from harness.compare.leaves import walk
from harness.compare.snapshot import GRADIENT, Call, Snapshot

Gradients = dict[str, torch.Tensor | None]  # By the argument's path.
Cotangents = Callable[[Tensors], Tensors]  # From the roots. A root that gets none is left out.


class FormulaError(Exception):
    """The backward pass raised. The cause is chained."""


def random_cotangents(roots: Tensors) -> Tensors:
    """Seeded and contiguous. Their signs differ, and none is near zero."""

    def draw(path: str, root: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(cotangent_seed(path))
        values = signed_ones((*root.shape, 2), generator).float()
        values = torch.view_as_complex(values) if root.is_complex() else values[..., 0]
        return root.new_empty(root.shape).copy_(values)

    return {path: draw(path, root) for path, root in roots.items()}


def signed_ones(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Random numbers whose sizes lie between 0.5 and 1."""
    values = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") - 0.5
    return values + torch.full_like(values, 0.5).copysign(values)


@dataclass
class Forward:
    call: FrozenCall
    mode: EveryOp
    tensors: Tensors  # As the call has left them.
    leaves: Tensors  # Those behind the arguments that require grad.
    outputs: dict[str, object]
    roots: Tensors  # The results and written arguments that gradients flow back from.
    has_drawn: bool  # Random numbers.

    @classmethod
    def of(
        cls,
        call: FrozenCall,
        mode: EveryOp | None = None,
        function: Callable[..., Any] | None = None,
        values: Mapping[str, torch.Tensor] | None = None,
    ) -> Forward:
        """Calls the op, or `function` in its place. `values` replace some of the arguments."""
        mode = mode or EveryOp(fill=fill_with_zeros)
        with torch.inference_mode(False), torch.set_grad_enabled(bool(call.grads)):
            tensors, leaves = call.tracked({**call.tensors(), **(values or {})})
            history = {path: each.grad_fn for path, each in tensors.items()}
            args, kwargs = call.bind(tensors)
            seed(0)
            states = generator_states()
            with call.autocasting(), mode:
                outputs = dict(walk((function or call.op)(*args, **kwargs), "output"))
        returned = set(map(id, outputs.values()))
        written = {
            argument_path(path): each
            for path, each in tensors.items()
            if each.grad_fn is not history[path] and id(each) not in returned
        }
        roots = {
            path: each
            for path, each in {**outputs, **written}.items()
            if _is_dense(each) and each.requires_grad
        }
        return cls(call, mode, tensors, leaves, outputs, roots, generator_states() != states)

    def results(self, arguments: Iterable[str]) -> dict[str, object]:
        return {**self.outputs, **{argument_path(path): self.tensors[path] for path in arguments}}

    def backward(self, cotangents: Tensors, retains_graph: bool = False) -> Gradients:
        for leaf in self.leaves.values():
            leaf.grad = None
        roots = [self.roots[path] for path in cotangents]
        seed(1)
        try:
            with torch.inference_mode(False), self.mode:
                torch.autograd.backward(roots, [*cotangents.values()], retain_graph=retains_graph)
        except Exception as error:
            raise FormulaError from error
        return {path: leaf.grad for path, leaf in self.leaves.items()}

    def record(self, arguments: Iterable[str], cotangents: Cotangents = random_cotangents) -> Call:
        """The results, these arguments, and the gradients. No gradient counts as zeros."""
        values = self.results(arguments)
        if self.roots:
            # A formula may overwrite them, which is a fault of its own.
            values = {p: x.detach().clone() if _is_dense(x) else x for p, x in values.items()}
            for path, each in self.backward(cotangents(self.roots)).items():
                zeros = torch.zeros_like(self.leaves[path])
                values[path + GRADIENT] = zeros if each is None else each.to_dense()
        return Call(Snapshot(), Snapshot.of(values.items()), set(values), roots=[*self.roots])


def _is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def argument_path(path: str) -> str:
    """How results name an argument. "output" is what they call the returned value."""
    return path.replace("output", "output (the argument)", path.partition("[")[0] == "output")


def side_of(call: FrozenCall, name: str, cotangents: Cotangents = random_cotangents) -> Side:
    return Side(name, lambda mode: [Forward.of(call, mode).record(call.mutated, cotangents)])

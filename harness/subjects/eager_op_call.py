"""A frozen call, made as a user makes it: through autocast and autograd."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from harness._torch.generators import generator_states
from harness._torch.isolation import seed
from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.capture.backward import cotangent_seed, dense_gradient, run_backward
from harness.capture.frozen_args import Tensors
from harness.capture.frozen_call import FrozenCall
from harness.compare.leaves import walk
from harness.compare.snapshot import GRADIENT, Call, Snapshot
from harness.engine.play import Wrap
from harness.model.raising import users_code
from harness.subjects.subject import Replaceable

Gradients = dict[str, torch.Tensor | None]  # By the argument's path.
Cotangents = Callable[[Tensors], Tensors]  # From the roots. A root that gets none is left out.


def random_cotangents(roots: Tensors) -> Tensors:
    """Makes seeded, contiguous cotangents. Their signs differ, and none is near zero."""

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
    generators: Mapping[str, tuple[int, int]]  # As in `Call`.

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
            with call.autocasting(), mode, users_code():
                result = (function or call.op)(*args, **kwargs)
        outputs = dict(walk(result, "output"))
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
        generators = {
            name: (states.get(name, now), now) for name, now in generator_states().items()
        }
        return cls(call, mode, tensors, leaves, outputs, roots, generators)

    @property
    def has_drawn(self) -> bool:
        return any(before != after for before, after in self.generators.values())

    def results(self, arguments: Iterable[str]) -> dict[str, object]:
        return {**self.outputs, **{argument_path(path): self.tensors[path] for path in arguments}}

    def backward(self, cotangents: Tensors, retains_graph: bool = False) -> Gradients:
        pairs = [(self.roots[path], each) for path, each in cotangents.items()]
        seed(1)
        with torch.inference_mode(False):
            return run_backward(pairs, self.leaves, lambda: self.mode, retains_graph)

    def record(self, arguments: Iterable[str], cotangents: Cotangents = random_cotangents) -> Call:
        """Records the results, these arguments, and the gradients. No gradient counts as zeros."""
        values, sent = self.results(arguments), cotangents(self.roots) if self.roots else {}
        if sent:
            # A formula may overwrite them, which is a fault of its own.
            values = {p: x.detach().clone() if _is_dense(x) else x for p, x in values.items()}
            for path, each in self.backward(sent).items():
                values[path + GRADIENT] = dense_gradient(self.leaves[path], each)
        after = Snapshot.of(values.items())
        return Call(Snapshot(), after, set(values), roots=[*sent], generators=self.generators)


def _is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def argument_path(path: str) -> str:
    """How results name an argument. "output" is what they call the returned value."""
    return path.replace("output", "output (the argument)", path.partition("[")[0] == "output")


def among(paths: Collection[str]) -> Cotangents:
    return lambda roots: random_cotangents({p: each for p, each in roots.items() if p in paths})


class EagerOpCall(Replaceable):
    """One call of an op. It leaves results, gradients and `arguments`: by default the written."""

    def __init__(
        self,
        call: FrozenCall,
        name: str,
        cotangents: Cotangents = random_cotangents,
        arguments: Sequence[str] | None = None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(name)
        self._call, self._cotangents, self._function = call, cotangents, function or call.op
        self._arguments = call.mutated if arguments is None else arguments

    def run(self, mode: EveryOp) -> Sequence[Call]:
        forward = Forward.of(self._call, mode, self._function)
        return [forward.record(self._arguments, self._cotangents)]

    def with_function(self, wrap: Wrap, name: str) -> EagerOpCall:
        return EagerOpCall(
            self._call, name, self._cotangents, self._arguments, wrap(self._function)
        )

    def with_roots(self, roots: Sequence[Collection[str]]) -> EagerOpCall:
        return EagerOpCall(self._call, self.name, among(roots[0]), self._arguments, self._function)

"""`State`: what a case's calls reach besides their arguments, as `StateFinder` has found it."""

import collections
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, tensors_in
from harness._torch.ops.library import Op
from harness.capture.captured import Variable
from harness.capture.restoring import Undo
from harness.compare.leaves import walk


@dataclass
class State:
    declared: Callable[[], object] | None = None  # The case's `state=`.
    # Of the Python functions that run, by key. Those of kernels are hidden from the compiler.
    variables: dict[Hashable, Variable] = field(default_factory=dict)
    of_kernels: dict[Hashable, Variable] = field(default_factory=dict)
    # Of the others, only the tensors are restored, so that a kernel's one-time set-up stays done.
    restored_whole: set[Hashable] = field(default_factory=set)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # That no variable leads to.
    reaches_made: bool = False  # Whether it uses tensors that the factory makes and does not pass.

    users: dict[str, Op] = field(default_factory=dict)  # By path, an op whose kernel reaches it.
    given: set[str] = field(default_factory=set)  # The paths of what ops with effects are passed.
    written: set[str] = field(default_factory=set)  # By a kernel that had not allocated them.
    scratch: set[str] = field(default_factory=set)  # Kernels fill these before they read them.
    # The ops that have effects, and whether they are called for nothing else.
    effects: dict[Op, bool] = field(default_factory=dict)
    retained_args: dict[Op, set[str]] = field(
        default_factory=dict
    )  # With the arguments that they keep.
    untagged_random: set[Op] = field(default_factory=set)
    draws: bool = False
    has_idle_draws: bool = False  # Nothing uses their numbers, so the compiler may drop them.
    allocates: bool = False  # Uninitialised memory.
    has_checkpoints: bool = False  # It calls a product or a kernel.
    differentiates: bool | None = None  # Whether a sequence makes its own backward passes.

    def save(self, undo: Undo) -> None:
        for key, variable in (self.of_kernels | self.variables).items():
            if key in self.variables or key in self.restored_whole:
                undo.save_variable(variable)
            else:
                undo.save_tensors(variable.get())
        undo.save_tensors(list(self.tensors.values()))

    def hidden(self) -> Iterator[tuple[str, object]]:
        """Every value that only kernels, or nothing but the dispatcher, leads to."""
        if self.declared:
            yield from walk(self.declared(), "state")
        taken = collections.Counter[str]()
        for variable in self.of_kernels.values():
            yield from walk(variable.get(), variable.name + "'" * taken[variable.name])
            taken[variable.name] += 1
        yield from self.tensors.items()


@dataclass
class Sighting:
    """A storage that an op has used. It is held weakly, since only what outlives a run is state."""

    storage: weakref.ref[torch.UntypedStorage]
    seen_as: weakref.ref[torch.Tensor]
    dtype: torch.dtype
    name: str

    @classmethod
    def of(cls, tensor: torch.Tensor, where: str) -> "Sighting":
        name = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} {where}"
        return cls(weakref.ref(tensor.untyped_storage()), weakref.ref(tensor), tensor.dtype, name)

    def tensor(self) -> torch.Tensor | None:
        """A tensor over the whole storage, if that is alive."""
        if (storage := self.storage()) is None:
            return None
        own = self.seen_as()
        if own is not None and own.untyped_storage() is storage and own.nbytes == storage.nbytes():
            return own
        with torch.inference_mode(False):
            return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage)


class Made:
    """Notes the tensors that a factory or a constructor makes, under names that recur each run."""

    def __init__(self, maker: str) -> None:
        self._where = f"that the {maker} made"
        self._counts = collections.Counter[str]()
        self._sightings: list[tuple[str, Sighting]] = []

    def __call__(self, call: Dispatched) -> Any:
        result = call.run(call.args, call.kwargs)
        given = {id(each.untyped_storage()) for each in call.tensors}
        for tensor in tensors_in(result):
            if id(tensor.untyped_storage()) not in given or call.facts.name == "lift_fresh":
                seen = Sighting.of(tensor, self._where)
                self._sightings.append((seen.name + "'" * self._counts[seen.name], seen))
                self._counts[seen.name] += 1
        return result

    def alive(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, sighting in self._sightings:
            if (tensor := sighting.tensor()) is not None:
                yield name, tensor

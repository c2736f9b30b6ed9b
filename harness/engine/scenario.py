"""`Scenario`: the calls that a case makes, and how their arguments come about."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness._torch.devices import as_default, waiting_for
from harness._torch.isolation import seed
from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import forget_meshes
from harness.capture.filling import fill_with_pattern
from harness.capture.state import Made, State
from harness.engine.target import Target
from harness.model.consensus import ALONE, Consensus

Params = Mapping[str, object]
Given = tuple[tuple[object, ...], dict[str, object]]  # One call's arguments.

# Apart, so that a `randn` in the function does not repeat one of its inputs.
MODULE_SEED, INPUT_SEEDS, CALL_SEEDS = 0, 1000, 2000
MOST_CALLS = CALL_SEEDS - INPUT_SEEDS
PROCESS_SEEDS = 10_000  # Added for each process that runs the case, except to a module's.


@dataclass(frozen=True)
class Inputs:
    """One way to call the factory."""

    factory: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: Params
    label: str  # For messages; empty without `sizes`.
    # Makes a variant of the factory's call. Of a sequence it takes the first call alone.
    change: Callable[[Given], Given] | None = None
    is_guess: bool = False  # That of the variant.

    def make(self) -> Given:
        """The arguments of the first call."""
        made = self.factory(*self.args, **self.kwargs)
        if inspect.isgenerator(made):
            with closing(made):
                made = next(made)
        return self.change(as_given(made)) if self.change else as_given(made)


def as_given(made: object) -> Given:
    if isinstance(made, Mapping):
        return (), dict(made)
    return tuple(made) if isinstance(made, tuple | list) else (made,), {}


@dataclass(frozen=True)
class Step:
    """Where one call's arguments came from."""

    inputs: Inputs
    is_bare: bool = False  # They were one value, in no tuple.
    place: int | None = None  # In a sequence, which of its calls it is.


@dataclass(frozen=True)
class Scenario:
    target: Target
    params: Params  # For a module's constructor.
    calls: Sequence[Inputs]  # Each gives one call, or as a generator a sequence of them.
    device: str
    inference: bool
    cuda_graphs: bool
    state: State = field(default_factory=State)
    autocast: torch.dtype | None = None
    no_backward: str = ""  # Why the calls are made under `torch.no_grad()`, if they are.
    consensus: Consensus = ALONE
    last: int | None = None  # The call after which to stop.
    steps: dict[int, Step] = field(default_factory=dict)  # By call. `play` fills it in.

    def seed(self, base: int, index: int) -> int:
        return base + index + PROCESS_SEEDS * self.consensus.index

    def up_to(self, index: int) -> Scenario:
        return replace(self, last=index)

    def inputs_label(self, index: int) -> str:
        return self.steps[index].inputs.label if index in self.steps else ""

    def label(self, index: int) -> str:
        """How a message names a call. A plain factory's first needs no explanation."""
        if not index and (0 not in self.steps or self.steps[0].place is None):
            return ""
        size = self.inputs_label(index)
        return f" on call {index + 1}" + (f" ({size})" if size else "")


@contextmanager
def making_tensors(device: str, random_seed: int, made: Made | None = None) -> Iterator[None]:
    """The context of a factory or a constructor, in which each run makes the same tensors."""
    seed(random_seed)
    forget_meshes()
    with waiting_for(device), as_default(device), EveryOp(made, fill_with_pattern):
        yield

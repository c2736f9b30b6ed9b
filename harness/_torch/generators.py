"""The global random generators, and copies of them for a run that must not move those."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from harness._torch import devices
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.tensors import kernel_keys

_States = Mapping[str, torch.Tensor]
_CPU = "torch"


def _of_torch() -> dict[str, torch.Generator]:
    """Returns torch's global generators, by the name that a message gives each."""
    current = devices.current_gpu()
    gpus = torch.cuda.default_generators if current is not None else ()
    named = {"CUDA" if at == current else f"CUDA {at}": each for at, each in enumerate(gpus)}
    return {_CPU: torch.default_generator, **named}


def _torchs_states() -> dict[str, torch.Tensor]:
    return {name: each.get_state() for name, each in _of_torch().items()}


def _digests(states: _States) -> dict[str, int]:
    return {name: zlib.crc32(state.numpy().data) for name, state in states.items()}


def generator_states() -> dict[str, int]:
    """Returns a digest of each global generator's state, by whose it is."""
    of_numpy: Any = numpy.random.get_state()
    return {
        **_digests(_torchs_states()),
        "NumPy": zlib.crc32(of_numpy[1], of_numpy[2]),
        "Python": hash(random.getstate()[1]),
    }


@dataclass(frozen=True)
class SavedGenerators:
    python: Any
    of_numpy: Any
    of_torch: _States
    owners: Mapping[str, torch.Generator]

    @classmethod
    def now(cls) -> SavedGenerators:
        return cls(random.getstate(), numpy.random.get_state(), _torchs_states(), _of_torch())

    def are_of_python_now(self) -> bool:
        """Returns whether Python's and NumPy's still stand where they did."""
        now: Any = numpy.random.get_state()
        is_same = all(map(numpy.array_equal, now, self.of_numpy))
        return is_same and random.getstate() == self.python

    def restore_those_of_python(self) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.of_numpy)

    def restore(self) -> None:
        self.restore_those_of_python()
        for name, state in self.of_torch.items():
            self.owners[name].set_state(state)


@contextmanager
def generators_restored() -> Iterator[None]:
    saved = SavedGenerators.now()
    try:
        yield
    finally:
        saved.restore()


class Generators:
    """Those that a run draws from: the global ones."""

    def states(self) -> Mapping[str, int]:
        return generator_states()

    def move_to(self, saved: SavedGenerators) -> None:
        saved.restore()

    def restored(self) -> AbstractContextManager[None]:
        return generators_restored()


class PrivateGenerators(Generators):
    """Give the numbers that the global ones would, from which other threads may be drawing."""

    def __init__(self, start: SavedGenerators) -> None:
        self._start, self.now = start, dict(start.of_torch)

    def states(self) -> Mapping[str, int]:
        return _digests(self.now)

    def stand_at(self, saved: SavedGenerators) -> bool:
        return self.states() == _digests(saved.of_torch)

    def move_to(self, saved: SavedGenerators) -> None:
        self.now = dict(saved.of_torch)

    @contextmanager
    def restored(self) -> Iterator[None]:
        earlier = dict(self.now)
        try:
            yield
        finally:
            self.now = earlier

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def draw(self, call: Dispatched, args: Args, kwargs: Kwargs) -> Any:
        """Makes the call of a random op of torch's."""
        named = call.by_name(args, kwargs)
        device = named.get("device") or next((each.device for each in call.tensors), "cpu")
        if torch.device(device).type != "cpu":
            return self._draw_on_gpu(call, args, kwargs)
        if "generator" not in named:  # It leaves the drawing to an op that takes one.
            with EveryOp(self._inside).pushed():
                return call.op.redispatch(kernel_keys(call.op, args, kwargs), *args, **kwargs)
        own = torch.Generator().set_state(self.now[_CPU])
        try:
            return call.op(*args, **{**kwargs, "generator": own})
        finally:
            self.now[_CPU] = own.get_state()

    def _inside(self, call: Dispatched) -> Any:
        if call.facts.is_random:
            return self.draw(call, call.args, call.kwargs)
        return call.run(call.args, call.kwargs)

    def _draw_on_gpu(self, call: Dispatched, args: Args, kwargs: Kwargs) -> Any:
        """A GPU's kernels read the global generator themselves, so it is lent for one launch."""
        owners = {name: each for name, each in self._start.owners.items() if name != _CPU}
        theirs = {name: each.get_state() for name, each in owners.items()}
        try:
            for name, each in owners.items():
                each.set_state(self.now[name])
            return call.run(args, kwargs)
        finally:
            for name, each in owners.items():
                self.now[name] = each.get_state()
                each.set_state(theirs[name])


_in_use: ContextVar[PrivateGenerators] = ContextVar("private_generators")


def private_generators() -> PrivateGenerators:
    return _in_use.get()

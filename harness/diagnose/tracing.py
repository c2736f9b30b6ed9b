"""What one eager call does with memory, op by op."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.isolation import isolated
from harness._torch.ops.interception import Args, Kwargs, Recording
from harness._torch.ops.library import Op, is_custom, schema_of
from harness._torch.pytree import plain_tensors
from harness._torch.triton.interpreter import interpreting_triton
from harness.checks.contracts.calls import by_name
from harness.compare.leaves import address
from harness.compare.overlap import overlap
from harness.engine.cell import Cell
from harness.engine.recording import Arguments
from harness.engine.target import Target

_Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Step:
    name: str  # Of a built-in op; empty for a custom one.
    written: _Tensors
    read: _Tensors
    results: _Tensors
    op: Op
    arguments: dict[str, Any]
    # Whether its result is new memory with the very values of its one operand, as from `x + 0`.
    is_idle_copy: bool

    @property
    def is_view(self) -> bool:
        return bool(self.results) and address(self.results[0]) in map(address, self.read)


@dataclass
class Trace:
    """One eager call. It holds every tensor, so that no address is used twice."""

    inputs: _Tensors = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: _Tensors = field(default_factory=list)

    @classmethod
    def of(cls, cell: Cell) -> Trace:
        trace = cls()

        def observer(arguments: Arguments) -> Recording:
            trace.inputs = _tensors(list(arguments.values().values()))
            return Recording(trace.record)

        def keeping_outputs(function: Target) -> Target:
            return lambda *args, **kwargs: trace.outputs.extend(_tensors(function(*args, **kwargs)))

        with isolated(), interpreting_triton(cell.spec.device):
            first = cell.scenario.up_to(0)
            cell.play_eager(first, keeping_outputs, observer=observer, records=False)
        return trace

    def record(self, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        named, mutated = by_name(op, args, kwargs), schema_of(op).mutated
        written = _tensors([value for name, value in named.items() if name in mutated])
        read = _tensors([value for name, value in named.items() if name not in mutated])
        name = "" if is_custom(op.namespace) else op.name().partition("::")[2].partition(".")[0]
        results = _tensors(result)
        is_idle = bool(name) and not written and _is_copy(read, results)
        self.steps.append(Step(name, written, read, results, op, named, is_idle))

    def holders(self, tensor: torch.Tensor) -> _Tensors:
        return [each for each in self.inputs if address(each) == address(tensor)]

    def writes(self, start: int = 0) -> _Tensors:
        return [tensor for step in self.steps[start:] for tensor in step.written]

    def is_written(self, tensor: torch.Tensor, start: int = 0) -> bool:
        return any(overlap(tensor, each) for each in self.writes(start))

    @property
    def op_writes(self) -> _Tensors:
        return [tensor for step in self.steps if not step.name for tensor in step.written]

    def named(self, *endings: str) -> Iterator[tuple[int, Step]]:
        return (
            (index, step)
            for index, step in enumerate(self.steps)
            if step.name.endswith(endings) and step.read + step.written
        )

    def idle_copies(self) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """The step, the copy, and each tensor that a compiler could put in its place."""
        sources: dict[int, _Tensors] = {}
        for index, step in enumerate(self.steps):
            if step.is_idle_copy:
                found = [step.read[0], *sources.get(address(step.read[0]), [])]
                sources[address(step.results[0])] = found
                yield from ((index, step.results[0], source) for source in found)

    def original(self, copy: torch.Tensor) -> _Tensors:
        return [source for _, made, source in self.idle_copies() if address(made) == address(copy)]

    def derives_from(self, tensor: torch.Tensor, source: torch.Tensor) -> bool:
        reached = {address(source)}
        for step in self.steps:
            if reached & set(map(address, step.read)):
                reached |= set(map(address, step.results))
        return address(tensor) in reached

    def dtype_views(self) -> list[Step]:
        return [
            step
            for step in self.steps
            if step.is_view and step.read[0].dtype != step.results[0].dtype
        ]

    def is_returned(self, tensor: torch.Tensor) -> bool:
        return address(tensor) in map(address, self.outputs)

    @property
    def calls(self) -> list[Step]:
        """The steps that call custom ops."""
        return [step for step in self.steps if not step.name]

    def views_written_by_ops(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each view that a custom op writes, with the input that it was taken from."""
        for tensor in self.op_writes:
            holders = self.holders(tensor)
            if not any(each.is_set_to(tensor) and each.dtype == tensor.dtype for each in holders):
                yield from ((tensor, each) for each in holders if overlap(each, tensor))

    def written_siblings(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of inputs in one storage, of which at least one is written."""
        for one, other in itertools.combinations(self.inputs, 2):
            shared = address(one) == address(other) and one is not other
            if shared and (self.is_written(one) or self.is_written(other)):
                yield one, other


def _tensors(value: object) -> _Tensors:
    return [tensor for tensor in plain_tensors(value) if tensor.numel()]


def _is_copy(read: _Tensors, results: _Tensors) -> bool:
    if len(read) != 1 or len(results) != 1 or address(read[0]) == address(results[0]):
        return False
    return read[0].dtype == results[0].dtype and torch.equal(
        read[0].flatten(), results[0].flatten()
    )

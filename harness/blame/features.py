"""What a program does with memory, in the terms by which the catalogue knows torch's bugs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.interception import Args, Kwargs, Recording
from harness._torch.isolation import isolated
from harness._torch.library import Op, is_custom, schema_of
from harness._torch.tensors import is_plain
from harness.contracts.calls import by_name, leaves
from harness.contracts.layouts import has_gaps, overlap, repeats
from harness.declare.spec import Spec
from harness.declare.target import Target
from harness.modes import Mode
from harness.run.program import address, running_eager

_Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Step:
    name: str  # Of a built-in op; empty for a custom one.
    written: _Tensors
    read: _Tensors
    results: _Tensors


@dataclass
class Trace:
    """One eager call. It holds every tensor, so that no address is used twice."""

    inputs: _Tensors
    steps: list[Step] = field(default_factory=list)
    outputs: _Tensors = field(default_factory=list)

    @classmethod
    def of(cls, target: Target, spec: Spec, mode: Mode) -> Trace:
        with isolated(), running_eager(target, spec, mode) as program:
            arguments = program.arguments(spec.inputs[0], 0)
            trace = cls(_tensors(list(arguments.values().values())))
            with Recording(trace.record):
                trace.outputs = _tensors(program.invoke(arguments, 0))
        return trace

    def record(self, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        named, mutated = by_name(op, args, kwargs), schema_of(op).mutated
        written = _tensors([value for name, value in named.items() if name in mutated])
        read = _tensors([value for name, value in named.items() if name not in mutated])
        name = "" if is_custom(op.namespace) else op.name().partition("::")[2].partition(".")[0]
        self.steps.append(Step(name, written, read, _tensors(result)))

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

    def original(self, copy: torch.Tensor) -> _Tensors:
        """What the tensor's memory was cloned from, if it was."""
        clones = (step for _, step in self.named("clone"))
        return [step.read[0] for step in clones if address(step.results[0]) == address(copy)]

    def views_written_by_ops(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each with the input that the program took it from."""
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
    found = (
        item for _, item in leaves(list(value.values()) if isinstance(value, dict) else value, "")
    )
    return [
        item for item in found if isinstance(item, torch.Tensor) and is_plain(item) and item.numel()
    ]


def _is_part(tensor: torch.Tensor) -> bool:
    return tensor.nbytes < tensor.untyped_storage().nbytes()


FEATURES: dict[str, Callable[[Trace], bool]] = {
    "an op writes overlapping arguments": lambda trace: any(
        overlap(one, other)
        for step in trace.steps
        if not step.name
        for one, other in itertools.combinations(step.written, 2)
    ),
    "an op writes a view of an input": lambda trace: any(
        True for _ in trace.views_written_by_ops()
    ),
    "an op writes a later part of an input": lambda trace: any(
        view.data_ptr() > whole.data_ptr() for view, whole in trace.views_written_by_ops()
    ),
    "an op writes a later plane": lambda trace: any(
        tensor.dim() > 1
        and tensor.storage_offset() > 0
        and not any(each.is_set_to(tensor) for each in trace.inputs)
        for tensor in trace.op_writes
    ),
    "an op writes a view of an offset input": lambda trace: any(
        whole.storage_offset() > 0 for _, whole in trace.views_written_by_ops()
    ),
    "an op writes through a dtype view": lambda trace: any(
        view.dtype != whole.dtype for view, whole in trace.views_written_by_ops()
    ),
    "an op writes part of a temporary": lambda trace: any(
        _is_part(tensor) and not trace.holders(tensor) for tensor in trace.op_writes
    ),
    "an op writes a clone of an offset input": lambda trace: any(
        source.storage_offset() > 0 and bool(trace.holders(source))
        for tensor in trace.op_writes
        for source in trace.original(tensor)
    ),
    "an op reads a clone of what it writes": lambda trace: any(
        overlap(source, written)
        for step in trace.steps
        if not step.name
        for tensor, written in itertools.product(step.read, step.written)
        for source in trace.original(tensor)
    ),
    "an op reads what an earlier one wrote": lambda trace: any(
        overlap(tensor, written)
        for earlier, later in itertools.combinations(trace.steps, 2)
        if not (earlier.name or later.name)
        for tensor, written in itertools.product(later.read, earlier.written)
    ),
    "a clone of what an op wrote is returned": lambda trace: any(
        overlap(source, written) and bool(trace.holders(source))
        for tensor, written in itertools.product(trace.outputs, trace.op_writes)
        for source in trace.original(tensor)
    ),
    "written inputs share a storage": lambda trace: any(
        not overlap(*pair) for pair in trace.written_siblings()
    ),
    "written inputs overlap": lambda trace: any(
        overlap(*pair) for pair in trace.written_siblings()
    ),
    "an input is written": lambda trace: any(map(trace.is_written, trace.inputs)),
    "a gradient needs an input that is written later": lambda trace: (
        any(each.requires_grad for each in trace.inputs)
        and any(
            bool(trace.holders(tensor)) and trace.is_written(tensor, index + 1)
            for index, step in enumerate(trace.steps)
            for tensor in step.read
        )
    ),
    "a write goes through an expanded view": lambda trace: any(map(repeats, trace.writes())),
    "an expanded tensor is updated by index": lambda trace: any(
        repeats(step.read[0])
        for _, step in trace.named("index_add", "index_copy", "index_put", "index_fill")
    ),
    "a foreach op writes": lambda trace: any(
        step.name.startswith("_foreach") and bool(step.written) for step in trace.steps
    ),
    "a dtype view of an input is read before a write": lambda trace: any(
        tensor.dtype != whole.dtype and trace.is_written(whole, index + 1)
        for index, step in enumerate(trace.steps)
        for tensor in step.read
        for whole in trace.holders(tensor)
    ),
    "an input is copied into another and then written": lambda trace: any(
        bool(trace.holders(step.written[0]) and trace.holders(source))
        and trace.is_written(source, index + 1)
        for index, step in trace.named("copy_")
        for source in step.read
    ),
    "a result is copied into an input and returned": lambda trace: any(
        bool(trace.holders(step.written[0])) and address(source) in map(address, trace.outputs)
        for _, step in trace.named("copy_")
        for source in step.read
    ),
    "a scatter's input is overwritten later": lambda trace: any(
        bool(trace.holders(step.read[0])) and overlap(step.read[0], written)
        for index, step in trace.named("_scatter")
        for later in trace.steps[index:]
        if address(step.results[0]) not in map(address, later.read)
        for written in later.written
    ),
    "as_strided reads a temporary with gaps": lambda trace: any(
        has_gaps(step.read[0]) and not trace.holders(step.read[0])
        for _, step in trace.named("as_strided", "as_strided_copy")
    ),
    "as_strided reads a written input with gaps": lambda trace: any(
        has_gaps(step.read[0])
        and bool(trace.holders(step.read[0]))
        and trace.is_written(step.read[0])
        for _, step in trace.named("as_strided", "as_strided_copy")
    ),
}

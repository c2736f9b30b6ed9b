"""What one eager call does with memory, op by op."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.isolation import isolated
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import Argument, Op, by_name, is_custom, schema_of
from harness._torch.pytree import plain_tensors
from harness._torch.triton.interpreter import interpreting_triton
from harness.compare.leaves import address
from harness.compare.overlap import overlap
from harness.engine.arguments import Arguments
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.engine.target import Target
from harness.variants.dtypes import FLOAT_DTYPES

_Tensors = list[torch.Tensor]
_Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class TracedOp:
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
        return bool(self.results) and shares(self.results[0], *self.read)


@dataclass
class Trace:
    """One eager call. It holds every tensor, so that no address is used twice."""

    inputs: _Tensors = field(default_factory=list)
    steps: list[TracedOp] = field(default_factory=list)
    outputs: _Tensors = field(default_factory=list)
    first_inputs: _Tensors = field(default_factory=list)  # Of the case's first call.
    constants: _Tensors = field(default_factory=list)  # No argument, parameter or buffer.
    floats: list[list[float]] = field(default_factory=list)  # The arguments of each call so far.
    configs: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    operands: dict[str, set[str]] = field(default_factory=dict)  # In words, by op.
    _is_in_kernel: bool = False

    @classmethod
    def of(cls, cell: Cell, call: int = 0) -> Trace:
        trace = cls(configs=cell.spec.configs)

        def observer(arguments: Arguments) -> EveryOp:
            values = list(arguments.values().values())
            trace.inputs = _tensors(values)
            modules = (each for each in values if isinstance(each, torch.nn.Module))
            named = [x for each in modules for x in (*each.parameters(), *each.buffers())]
            named += _tensors([arguments.args, arguments.kwargs])
            trace.constants = [each for each in trace.inputs if not shares(each, *named)]
            trace.floats.append([each for each in values if isinstance(each, float)])
            trace.first_inputs = trace.first_inputs if arguments.index else trace.inputs
            trace.steps, trace.outputs, trace.operands = [], [], {}
            return EveryOp(trace.see)

        def keeping_outputs(function: Target) -> Target:
            def call(*args: object, **kwargs: object) -> object:
                trace.outputs += _tensors(result := function(*args, **kwargs))
                return result

            return call

        refusal = suppress(PlayError) if cell.is_refused else nullcontext()
        with isolated(), interpreting_triton(cell.spec.device), refusal:
            cell.play_eager(
                cell.scenario.up_to(call), keeping_outputs, observer=observer, records=False
            )
        return trace

    def see(self, call: Dispatched) -> Any:
        is_outermost, self._is_in_kernel = not self._is_in_kernel, True
        if is_outermost:
            words = self.operands.setdefault(call.facts.name.removesuffix("_"), set())
            words.update(word for each in _tensors(call.tensors) for word in _words_for(each))
        try:
            result = call.run(call.args, call.kwargs)
        finally:
            self._is_in_kernel = not is_outermost
        if is_outermost and isinstance(call.op, Op):
            self._record(call.op, call.args, call.kwargs, result)
        return result

    def _record(self, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        named, mutated = by_name(op, args, kwargs), schema_of(op).mutated
        written = _tensors([value for name, value in named.items() if name in mutated])
        read = _tensors([value for name, value in named.items() if name not in mutated])
        name = "" if is_custom(op) else op.name().partition("::")[2].partition(".")[0]
        results = _tensors(result)
        is_idle = bool(name) and not written and _is_copy(read, results)
        self.steps.append(TracedOp(name, written, read, results, op, named, is_idle))

    def is_input(self, tensor: torch.Tensor) -> bool:
        return any(each.is_set_to(tensor) for each in self.inputs)

    def holders(self, tensor: torch.Tensor) -> _Tensors:
        """The inputs in whose storage the tensor lies."""
        return [each for each in self.inputs if shares(each, tensor)]

    def writes(self, start: int = 0) -> _Tensors:
        return [tensor for step in self.steps[start:] for tensor in step.written]

    def is_written(self, tensor: torch.Tensor, start: int = 0) -> bool:
        return any(overlap(tensor, each) for each in self.writes(start))

    def is_overwritten_input(self, tensor: torch.Tensor, start: int = 0) -> bool:
        return bool(self.holders(tensor)) and self.is_written(tensor, start)

    def starting(self, prefix: str) -> list[TracedOp]:
        return [step for step in self.steps if step.name.startswith(prefix)]

    def copies_into(self) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
        """The step, source and target of each `copy_`."""
        return [(at, *pair) for at, s in self.named("copy_") for pair in read_and_written([s])]

    @property
    def op_writes(self) -> _Tensors:
        return [tensor for step in self.calls for tensor in step.written]

    def named(self, *endings: str) -> Iterator[tuple[int, TracedOp]]:
        return (
            (index, step)
            for index, step in enumerate(self.steps)
            if step.name.endswith(endings) and step.read + step.written
        )

    def idle_copies(self, *names: str) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """The step, the copy, and each tensor that could take its place. `names` limits the ops."""
        sources: dict[int, _Tensors] = {}
        for index, step in enumerate(self.steps):
            if step.is_idle_copy:
                found = [step.read[0], *sources.get(address(step.read[0]), [])]
                sources[address(step.results[0])] = found
                if not names or step.name in names:
                    yield from ((index, step.results[0], source) for source in found)

    def original(self, copy: torch.Tensor) -> _Tensors:
        return [source for _, made, source in self.idle_copies() if shares(made, copy)]

    def derives_from(self, tensor: torch.Tensor, source: torch.Tensor) -> bool:
        reached = {address(source)}
        for step in self.steps:
            if reached & set(map(address, step.read)):
                reached |= set(map(address, step.results))
        return address(tensor) in reached

    def dtype_views(self) -> list[TracedOp]:
        return [s for s in self.steps if s.is_view and s.read[0].dtype != s.results[0].dtype]

    def is_returned(self, tensor: torch.Tensor) -> bool:
        return shares(tensor, *self.outputs)

    @property
    def calls(self) -> list[TracedOp]:
        """The steps that call custom ops."""
        return [step for step in self.steps if not step.name]

    @property
    def signatures(self) -> list[list[Argument]]:
        return [schema_of(step.op).arguments for step in self.calls]

    def written_together(self) -> list[_Pair]:
        return [pair for step in self.calls for pair in itertools.permutations(step.written, 2)]

    def inputs_copied_for_ops(self) -> _Tensors:
        return [each for t in self.op_writes for each in self.original(t) if self.holders(each)]

    def computed_op_writes(self) -> Iterator[torch.Tensor]:
        """The temporaries that custom ops write. After a write, an input's value is one too."""
        for index, step in enumerate(self.steps):
            earlier = [tensor for each in self.steps[:index] for tensor in each.written]
            written = [] if step.name else step.written
            yield from (t for t in written if not self.holders(t) or shares(t, *earlier))

    def views_written_by_ops(self) -> Iterator[_Pair]:
        """Each view that a custom op writes, with the input that it was taken from."""
        for tensor in self.op_writes:
            holders = self.holders(tensor)
            if not any(each.is_set_to(tensor) and each.dtype == tensor.dtype for each in holders):
                yield from ((tensor, each) for each in holders if overlap(each, tensor))

    def written_siblings(self) -> Iterator[_Pair]:
        """Pairs of inputs in one storage, of which at least one is written."""
        for one, other in itertools.combinations(self.inputs, 2):
            shared = shares(one, other) and one is not other
            if shared and (self.is_written(one) or self.is_written(other)):
                yield one, other


def shares(tensor: torch.Tensor, *others: torch.Tensor) -> bool:
    """Whether the tensor lies in the storage of one of the others."""
    return address(tensor) in map(address, others)


def is_part(tensor: torch.Tensor) -> bool:
    return tensor.nbytes < tensor.untyped_storage().nbytes()


def read_and_written(steps: Iterable[TracedOp]) -> list[_Pair]:
    return [pair for step in steps for pair in itertools.product(step.read, step.written)]


def _tensors(value: object) -> _Tensors:
    return [tensor for tensor in plain_tensors(value) if tensor.numel()]


def _is_copy(read: _Tensors, results: _Tensors) -> bool:
    if len(read) != 1 or len(results) != 1 or shares(read[0], results[0]):
        return False
    return read[0].dtype == results[0].dtype and read[0].flatten().equal(results[0].flatten())


def _words_for(tensor: torch.Tensor) -> Iterator[str]:
    """Yields its dtype, and the word of each variant whose values it has."""
    yield str(tensor.dtype).removeprefix("torch.")
    if tensor.dtype in FLOAT_DTYPES and not tensor.is_meta:
        is_finite = tensor.isfinite()
        marks = {
            "zeros": tensor == 0,
            "extremes": is_finite & (tensor * tensor).isinf(),
            "nonfinite": ~is_finite,
        }
        yield from (word for word, each in marks.items() if each.any())
